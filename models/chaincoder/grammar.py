"""Python's abstract grammar and built-in names, written down so that tokens do not depend on the interpreter."""

import re

_NODES = """
    Module(body,type_ignores) FunctionDef(name,args,body,decorator_list,returns,type_comment,type_params)
    AsyncFunctionDef(name,args,body,decorator_list,returns,type_comment,type_params)
    ClassDef(name,bases,keywords,body,decorator_list,type_params) Return(value) Delete(targets)
    Assign(targets,value,type_comment) TypeAlias(name,type_params,value) AugAssign(target,op,value)
    AnnAssign(target,annotation,value,simple) For(target,iter,body,orelse,type_comment)
    AsyncFor(target,iter,body,orelse,type_comment) While(test,body,orelse) If(test,body,orelse)
    With(items,body,type_comment) AsyncWith(items,body,type_comment) Match(subject,cases) Raise(exc,cause)
    Try(body,handlers,orelse,finalbody) TryStar(body,handlers,orelse,finalbody) Assert(test,msg) Import(names)
    ImportFrom(module,names,level) Global(names) Nonlocal(names) Expr(value) BoolOp(op,values) NamedExpr(target,value)
    BinOp(left,op,right) UnaryOp(op,operand) Lambda(args,body) IfExp(test,body,orelse) Dict(keys,values) Set(elts)
    ListComp(elt,generators) SetComp(elt,generators) DictComp(key,value,generators) GeneratorExp(elt,generators)
    Await(value) Yield(value) YieldFrom(value) Compare(left,ops,comparators) Call(func,args,keywords)
    FormattedValue(value,conversion,format_spec) JoinedStr(values) Constant(value,kind) Attribute(value,attr,ctx)
    Subscript(value,slice,ctx) Starred(value,ctx) Name(id,ctx) List(elts,ctx) Tuple(elts,ctx) Slice(lower,upper,step)
    comprehension(target,iter,ifs,is_async) ExceptHandler(type,name,body)
    arguments(posonlyargs,args,vararg,kwonlyargs,kw_defaults,kwarg,defaults) arg(arg,annotation,type_comment)
    keyword(arg,value) alias(name,asname) withitem(context_expr,optional_vars) match_case(pattern,guard,body)
    MatchValue(value) MatchSingleton(value) MatchSequence(patterns) MatchMapping(keys,patterns,rest)
    MatchClass(cls,patterns,kwd_attrs,kwd_patterns) MatchStar(name) MatchAs(pattern,name) MatchOr(patterns)
    TypeVar(name,bound,default_value) ParamSpec(name,default_value) TypeVarTuple(name,default_value)
"""

FIELDS = {name: tuple(fields.split(",")) for name, fields in re.findall(r"(\w+)\((.*?)\)", _NODES)}
"""Each node's fields in declared order, as of Python 3.13."""

LATE_FIELDS: dict[str, list[object] | None] = {"type_params": [], "default_value": None}
"""Fields that Python 3.11 lacks, with their unused values. They are written only where a program uses them."""

CONTEXTS = ("Load", "Store", "Del")

_FIELDLESS = """
    Pass Break Continue And Or Add Sub Mult MatMult Div Mod Pow LShift RShift BitOr BitXor BitAnd FloorDiv Invert Not
    UAdd USub Eq NotEq Lt LtE Gt GtE Is IsNot In NotIn
"""
FIELDLESS = tuple(_FIELDLESS.split())
"""The nodes that are leaves."""

_BUILTINS = """
    ArithmeticError AssertionError AttributeError BaseException BaseExceptionGroup BlockingIOError BrokenPipeError
    BufferError BytesWarning ChildProcessError ConnectionAbortedError ConnectionError ConnectionRefusedError
    ConnectionResetError DeprecationWarning EOFError Ellipsis EncodingWarning EnvironmentError Exception
    ExceptionGroup FileExistsError FileNotFoundError FloatingPointError FutureWarning GeneratorExit IOError
    ImportError ImportWarning IndentationError IndexError InterruptedError IsADirectoryError KeyError
    KeyboardInterrupt LookupError MemoryError ModuleNotFoundError NameError NotADirectoryError NotImplemented
    NotImplementedError OSError OverflowError PendingDeprecationWarning PermissionError ProcessLookupError
    PythonFinalizationError RecursionError ReferenceError ResourceWarning RuntimeError RuntimeWarning
    StopAsyncIteration StopIteration SyntaxError SyntaxWarning SystemError SystemExit TabError TimeoutError TypeError
    UnboundLocalError UnicodeDecodeError UnicodeEncodeError UnicodeError UnicodeTranslateError UnicodeWarning
    UserWarning ValueError Warning WindowsError ZeroDivisionError _IncompleteInputError abs aiter all anext any ascii
    bin bool breakpoint bytearray bytes callable chr classmethod compile complex copyright credits delattr dict dir
    divmod enumerate eval exec exit filter float format frozenset getattr globals hasattr hash help hex id input int
    isinstance issubclass iter len license list locals map max memoryview min next object oct open ord pow print
    property quit range repr reversed round set setattr slice sorted staticmethod str sum super tuple type vars zip
"""
BUILTINS = frozenset(_BUILTINS.split())

ATOM = re.compile(r"(\w+)\(\)|(\w+)\((\w+)=|,(\w+)=|None|'u'|.", re.DOTALL)
"""The smallest parts of a frame. The groups are a context, a node and its first field, and a later field."""

ATOMS = (
    *(f"{name}({fields[0]}=" for name, fields in FIELDS.items()),
    *sorted({f",{field}=" for fields in FIELDS.values() for field in fields[1:]}),
    *(f"{name}()" for name in CONTEXTS),
    "None",
    "'u'",
    *"[]),-0123456789",
)
"""Every frame of every program can be spelled from these."""
