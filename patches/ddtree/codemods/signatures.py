"""Add a parameter to a function of SGLang's."""

import libcst as cst

from patchkit.codemods import Function


def add_parameter(function: Function, parameter: str) -> None:
    """It becomes the last named one. The list gets a line for each, as a long one has."""
    model = cst.parse_statement(f"def f(\n    self,\n    {parameter},\n): ...")
    function.transform(_AddParameter(cst.ensure_type(model, cst.FunctionDef)))


class _AddParameter(cst.CSTTransformer):
    def __init__(self, model: cst.FunctionDef) -> None:
        self._model = model

    def visit_FunctionDef(self, node: cst.FunctionDef) -> bool:
        return False

    def leave_FunctionDef(
        self, original_node: cst.FunctionDef, updated_node: cst.FunctionDef
    ) -> cst.FunctionDef:
        inner, new = self._model.params.params
        old = updated_node.params
        named = [_ended_as(inner, each) for each in old.kwonly_params or old.params]
        if old.star_kwarg is not None:
            old = old.with_changes(star_kwarg=_ended_as(new, old.star_kwarg))
            new = _ended_as(inner, new)
        if old.kwonly_params:
            params = old.with_changes(
                params=[_ended_as(inner, each) for each in old.params],
                star_arg=cst.ParamStar(cst.ensure_type(inner.comma, cst.Comma)),
                kwonly_params=[*named, new],
            )
        else:
            params = old.with_changes(params=[*named, new])
        opening = self._model.whitespace_before_params
        return updated_node.with_changes(params=params, whitespace_before_params=opening)


def _ended_as(model: cst.Param, parameter: cst.Param) -> cst.Param:
    gap = model.whitespace_after_param
    return parameter.with_changes(comma=model.comma, whitespace_after_param=gap)
