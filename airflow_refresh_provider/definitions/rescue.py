"""Naming ``_rescued_data`` turns rescuing on, for a pipeline's own files and for those of the pipelines that it reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from airflow_refresh_provider.definitions.flows import map_all_references
from airflow_refresh_provider.model.pipeline import Pipeline, Reference
from airflow_refresh_provider.model.source import RESCUED_DATA
from airflow_refresh_provider.sql.tokens import code_tokens


def with_rescue_where_named(
    pipelines: Mapping[str, Pipeline], parents: Mapping[str, Iterable[str]]
) -> dict[str, Pipeline]:
    """Return the pipelines, which come upstream first, with rescuing turned on where the column is needed."""
    changed, wanted = dict(pipelines), set[str]()
    for name, pipeline in reversed(list(pipelines.items())):
        if name in wanted or _names_the_column(pipeline):
            changed[name] = map_all_references(pipeline, _rescuing)
            # Only a star passes the column on. Any other parent that has it names it itself.
            wanted.update(parent for parent in parents[name] if "*" in _texts(pipelines[parent]))
    return changed


def _texts(pipeline: Pipeline) -> str:
    pieces = [piece for piece in pipeline.query.pieces if isinstance(piece, str)]
    pieces += [name for flow in pipeline.flows if flow.cdc for name in flow.cdc.columns.names]
    return "\n".join(
        [*pieces, *(rule.condition for rule in pipeline.expectations), *(it.name for it in pipeline.columns)]
    )


def _names_the_column(pipeline: Pipeline) -> bool:
    if RESCUED_DATA not in (text := _texts(pipeline).lower()):
        return False
    return any(
        token.kind != "string" and token.text.strip('`"') == RESCUED_DATA
        for token in code_tokens(text, pipeline.dialect)
    )


def _rescuing(reference: Reference) -> Reference:
    source = reference.source
    if source.files is None or source.files.rescued_column:
        return reference
    return replace(reference, source=replace(source, files=replace(source.files, rescued_column=RESCUED_DATA)))
