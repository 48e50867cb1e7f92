"""The families of generated problems. Each has a statement, an answer, and two programs with a loop and a condition.

In the templates, `T<x>` is a test of `x` and `C<x>` a change of it, both drawn per problem. Programs find their input
in `a`, a list, or `n`, a number. An answer is computed apart from the programs, which are never run to make data.
"""

from collections.abc import Callable
from itertools import accumulate, combinations, groupby, pairwise, takewhile
from math import prod
from typing import Any, NamedTuple


class Family(NamedTuple):
    statement: str
    answer: Callable[[Any, Callable[[int], bool], Callable[[int], int]], Any]
    """From the input, the test and the change: a number, a list of numbers or a truth value."""
    long: str
    """`|` ends a line, and each `>` at the start of a line indents it."""
    short: str
    largest: int | None = None
    """Where the input is one number, its upper bound."""


def _collect(loop: str, item: str, shown: str = "*r") -> str:
    return f"r = []|for {loop}:|>if T<x>:|>>r.append({item})|print({shown})"


FAMILIES = {
    "sum": Family(
        "Take the numbers that are {test} and {change}. Print their sum.",
        lambda a, t, c: sum(map(c, filter(t, a))),
        "r = 0|for x in a:|>if T<x>:|>>r += C<x>|print(r)",
        "print(sum(C<x> for x in a if T<x>))",
    ),
    "product": Family(
        "Find the product of the numbers that are {test}, then {change}.",
        lambda a, t, c: c(prod(filter(t, a))),
        "r = 1|for x in a:|>if T<x>:|>>r *= x|print(C<r>)",
        "import math|print(C<math.prod(x for x in a if T<x>)>)",
    ),
    "count": Family(
        "For every number, {change}. How many results are {test}?",
        lambda a, t, c: sum(map(t, map(c, a))),
        "r = 0|for x in a:|>y = C<x>|>if T<y>:|>>r += 1|print(r)",
        "print(len([x for x in a if T<(C<x>)>]))",
    ),
    "largest": Family(
        "Find the largest number that is {test}, or 0, then {change}.",
        lambda a, t, c: c(max([0, *filter(t, a)])),
        "r = 0|for x in a:|>if T<x> and x > r:|>>r = x|print(C<r>)",
        "r = max([x for x in a if T<x>] + [0])|print(C<r>)",
    ),
    "smallest": Family(
        "Find the smallest number that is {test}, or 99, then {change}.",
        lambda a, t, c: c(min([99, *filter(t, a)])),
        "r = 99|for x in a:|>if T<x>:|>>r = min(r, x)|print(C<r>)",
        "r = min([x for x in a if T<x>] + [99])|print(C<r>)",
    ),
    "first": Family(
        "Take the first number that is {test} and {change}. Print -1 if there is none.",
        lambda a, t, c: next(map(c, filter(t, a)), -1),
        "for x in a:|>if T<x>:|>>print(C<x>)|>>break|else:|>print(-1)",
        "r = [C<x> for x in a if T<x>]|print(r[0] if r else -1)",
    ),
    "last": Family(
        "Take the last number that is {test} and {change}. Print -1 if there is none.",
        lambda a, t, c: next(map(c, filter(t, a[::-1])), -1),
        "r = -1|for x in a:|>if T<x>:|>>r = C<x>|print(r)",
        "r = [C<x> for x in a if T<x>]|print(r[-1] if r else -1)",
    ),
    "filter": Family(
        "Keep the numbers that are {test} and {change}. Print them in order.",
        lambda a, t, c: list(map(c, filter(t, a))),
        _collect("x in a", "C<x>"),
        "print(*[C<x> for x in a if T<x>])",
    ),
    "reverse": Family(
        "Keep the numbers that are {test} and {change}. Print them backwards.",
        lambda a, t, c: list(map(c, filter(t, a)))[::-1],
        _collect("x in a", "C<x>", "*r[::-1]"),
        "print(*[C<x> for x in reversed(a) if T<x>])",
    ),
    "sort": Family(
        "Keep the numbers that are {test} and {change}. Print the results sorted.",
        lambda a, t, c: sorted(map(c, filter(t, a))),
        _collect("x in a", "C<x>", "*sorted(r)"),
        "print(*sorted(C<x> for x in a if T<x>))",
    ),
    "distinct": Family(
        "Count the different numbers that are {test}, then {change}.",
        lambda a, t, c: c(len(set(filter(t, a)))),
        "r = set()|for x in a:|>if T<x>:|>>r.add(x)|print(C<len(r)>)",
        "print(C<len({x for x in a if T<x>})>)",
    ),
    "replace": Family(
        "Where a number is {test}, {change}. Print the whole list.",
        lambda a, t, c: [c(x) if t(x) else x for x in a],
        "for i in range(len(a)):|>if T<a[i]>:|>>a[i] = C<a[i]>|print(*a)",
        "print(*[C<x> if T<x> else x for x in a])",
    ),
    "drop": Family(
        "Remove the numbers that are {test}. For the rest, {change} and print them.",
        lambda a, t, c: [c(x) for x in a if not t(x)],
        "r = []|for x in a:|>if T<x>:|>>continue|>r.append(C<x>)|print(*r)",
        "print(*[C<x> for x in a if not T<x>])",
    ),
    "any": Family(
        "For every number, {change}. Is any result {test}?",
        lambda a, t, c: any(map(t, map(c, a))),
        "r = NO|for x in a:|>y = C<x>|>if T<y>:|>>r = YES|print(r)",
        "print(YES if any(T<(C<x>)> for x in a) else NO)",
    ),
    "all": Family(
        "For every number, {change}. Are all results {test}?",
        lambda a, t, c: all(map(t, map(c, a))),
        "r = YES|for x in a:|>y = C<x>|>if not T<y>:|>>r = NO|print(r)",
        "print(YES if all(T<(C<x>)> for x in a) else NO)",
    ),
    "places": Family(
        "Find the indices of the numbers that are {test}, {change} and print them.",
        lambda a, t, c: [c(i) for i in range(len(a)) if t(a[i])],
        _collect("i, x in enumerate(a)", "C<i>"),
        "print(*[C<i> for i in range(len(a)) if T<a[i]>])",
    ),
    "streak": Family(
        "Find the length of the longest run of numbers that are {test}, then {change}.",
        lambda a, t, c: c(max(len(list(run)) * passes for passes, run in groupby(a, t))),
        "r = k = 0|for x in a:|>if T<x>:|>>k += 1|>else:|>>k = 0|>r = max(r, k)|print(C<r>)",
        "r = [0]|for x in a:|>r.append(r[-1] + 1 if T<x> else 0)|print(C<max(r)>)",
    ),
    "until": Family(
        "Sum the numbers before the first one that is {test}, then {change}.",
        lambda a, t, c: c(sum(takewhile(lambda x: not t(x), a))),
        "r = 0|for x in a:|>if T<x>:|>>break|>r += x|print(C<r>)",
        "r = 0|while a and not T<a[0]>:|>r += a.pop(0)|print(C<r>)",
    ),
    "running": Family(
        "Take the numbers that are {test} and {change}. Print the running totals.",
        lambda a, t, c: list(accumulate(map(c, filter(t, a)))),
        "s = 0|r = []|for x in a:|>if T<x>:|>>s += C<x>|>>r.append(s)|print(*r)",
        "from itertools import accumulate|print(*accumulate(C<x> for x in a if T<x>))",
    ),
    "neighbours": Family(
        "Count the neighbours whose distance is {test}, then {change}.",
        lambda a, t, c: c(sum(t(abs(x - y)) for x, y in pairwise(a))),
        "r = 0|for i in range(1, len(a)):|>if T<abs(a[i] - a[i - 1])>:|>>r += 1|print(C<r>)",
        "r = sum(1 for x, y in zip(a, a[1:]) if T<abs(x - y)>)|print(C<r>)",
    ),
    "pairs": Family(
        "Count the pairs whose sum is {test}, then {change}.",
        lambda a, t, c: c(sum(t(x + y) for x, y in combinations(a, 2))),
        "r = 0|for i in range(len(a)):|>for j in range(i):|>>if T<(a[i] + a[j])>:|>>>r += 1|print(C<r>)",
        "r = 0|while a:|>x = a.pop()|>r += len([y for y in a if T<(x + y)>])|print(C<r>)",
    ),
    "range": Family(
        "Among 1 to n, take those that are {test} and {change}. Print their sum.",
        lambda n, t, c: sum(map(c, filter(t, range(1, n + 1)))),
        "r = 0|for x in range(1, n + 1):|>if T<x>:|>>r += C<x>|print(r)",
        "r = 0|while n > 0:|>if T<n>:|>>r += C<n>|>n -= 1|print(r)",
        largest=30,
    ),
    "digits": Family(
        "Sum the digits of n that are {test}, then {change}.",
        lambda n, t, c: c(sum(filter(t, map(int, str(n))))),
        "r = 0|while n > 0:|>x = n % 10|>if T<x>:|>>r += x|>n //= 10|print(C<r>)",
        "print(C<sum(x for x in map(int, str(n)) if T<x>)>)",
        largest=9999,
    ),
    "divisors": Family(
        "Count the divisors of n that are {test}, then {change}.",
        lambda n, t, c: c(sum(t(x) for x in range(1, n + 1) if n % x == 0)),
        "r = 0|for x in range(1, n + 1):|>if n % x == 0 and T<x>:|>>r += 1|print(C<r>)",
        "print(C<len([x for x in range(1, n + 1) if n % x == 0 and T<x>])>)",
        largest=200,
    ),
}
