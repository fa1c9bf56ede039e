"""Users' template files, loaded into this process."""

import linecache
import os
import sys
import tokenize
import traceback
import types
import zlib
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass

from tunecli.errors import PluginError
from tunecli.schedules.registry import plugin_templates, templates, unregister


@dataclass(frozen=True)
class Plugin:
    """A file as it was when the run began. Workers get the text, so they need not see the path."""

    path: str
    source: str


_owners: dict[str, Plugin] = {}
"""By the name of a template."""


def plugin_source(template: str) -> str:
    """The text of the file that registered a template, or nothing for a built-in one."""
    return _owners[template].source if template in _owners else ""


def load_plugins(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Make these files' templates, and no other plugin's, known to this process."""
    install_plugins(read_plugins(paths))


def read_plugins(paths: Iterable[str | os.PathLike[str]]) -> tuple[Plugin, ...]:
    return tuple(_read(path) for path in dict.fromkeys(map(os.path.abspath, paths)))


def install_plugins(plugins: Iterable[Plugin]) -> None:
    _forget_plugins()
    try:
        for plugin in plugins:
            for name in _execute(plugin):
                if _owners.setdefault(name, plugin).path != plugin.path:
                    raise PluginError(
                        f"both {_owners[name].path} and {plugin.path} register a template named "
                        f"{name!r}; rename one"
                    )
    except PluginError:
        _forget_plugins()
        raise


def _forget_plugins() -> None:
    _owners.clear()
    for template in plugin_templates():
        unregister(template.name)


def _read(path: str) -> Plugin:
    try:
        with tokenize.open(path) as file:
            return Plugin(path, file.read())
    except OSError as error:
        raise PluginError(
            f"cannot read the plugin {path}: {error.strerror}; check --plugin"
        ) from error
    except (SyntaxError, UnicodeError) as error:
        raise PluginError(f"the plugin {path} is not Python text; save it as UTF-8") from error


def _execute(plugin: Plugin) -> list[str]:
    """The names of the templates that a file registers."""
    before = templates()
    module = types.ModuleType(f"tunecli_plugin_{zlib.crc32(os.fsencode(plugin.path)):08x}")
    module.__file__ = plugin.path
    # Dataclasses look their module up. Tracebacks read this cache, and keep an undated entry.
    sys.modules[module.__name__] = module
    lines = plugin.source.splitlines(keepends=True)
    linecache.cache[plugin.path] = (len(plugin.source), None, lines, plugin.path)
    try:
        # Standard output may have to hold one JSON document and nothing else.
        with redirect_stdout(sys.stderr):
            exec(compile(plugin.source, plugin.path, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        raise PluginError(_explain(plugin, error)) from error
    names = [one.name for one in templates() if not any(one is old for old in before)]
    if not names:
        raise PluginError(
            f"the plugin {plugin.path} registers no template; "
            "put @tunecli.plugin.register above its Template class"
        )
    return names


def _explain(plugin: Plugin, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == plugin.path]
    reason = str(error)
    if isinstance(error, SyntaxError) and error.filename == plugin.path:
        lines, reason = [error.lineno], error.msg
    place = f", line {lines[-1]}" if lines and lines[-1] else ""
    if not isinstance(error, PluginError):
        reason = f"{type(error).__name__}: {reason}; correct the file"
    return f"cannot load the plugin {plugin.path}{place}: {reason}"
