"""Loading from Hugging Face. `transformers` is optional and slow to import."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rayjobs.errors import UserError


@contextmanager
def loading(setting: str, name: str) -> Iterator[Any]:
    """The library, kept quiet, for loading the model that `setting` names. A failure is the user's to mend."""
    try:
        import transformers
    except ImportError:
        raise UserError(f"{setting} needs transformers: pip install transformers") from None
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError) as error:
        raise UserError(f"{setting}: cannot load '{name}': {str(error).strip().splitlines()[0]}") from None
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
