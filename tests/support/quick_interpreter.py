"""Spare Triton's interpreter two pieces of work that change no result, and that take most of its time."""

import dataclasses


def quicken_interpreter():
    """A release that has renamed any of this is left as it is."""
    try:
        from triton.runtime import interpreter

        builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
        patch_language = interpreter._patch_lang
        # It computes each integer sum and product again in 64 bits, and looks at that only when debugging.
        options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    except (ImportError, AttributeError, TypeError):
        return
    modules = set()

    def patch_once(function):
        """It patches the language anew for every call of a jitted function. Once for each launch will do."""
        if function.__module__ not in modules:
            modules.add(function.__module__)
            return patch_language(function)

    def launch_afresh(*arguments, **keywords):
        modules.clear()
        return launch(*arguments, **keywords)

    builder.options = options
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
