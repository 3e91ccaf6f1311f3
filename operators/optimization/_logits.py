"""Finds the tensors that show how large a model's logits are, in attention and at its end."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from smdebug_stream import Stats, Step

SCORES = re.compile(r"score|logit|att(ention|n)_?weight|(^|[._/])qk$", re.IGNORECASE)
QUERY = re.compile(r"(?<=[._/])(q|wq|to_q|q_proj|q_lin|query|query_dense)$")
KEY_OF = {"q": "k", "wq": "wk", "to_q": "to_k", "q_proj": "k_proj", "q_lin": "k_lin"}
KEY_OF |= {"query": "key", "query_dense": "key_dense"}
FUSED = re.compile(r"[._/](w?qkv|to_qkv|qkv_proj|c_attn|query_key_value)$", re.IGNORECASE)
FUSED_WEIGHT = re.compile(r"[._/]in_proj_weight$")
NORMED = re.compile(r"[._/](q|query|qk)_?(layer_?)?norm$")
OVER_PRODUCT = 10
"""The largest logit over the product of the usual sizes of queries and keys. It is about 5 while
the two are unrelated, and grows as they line up."""
FEWEST_CLASSES = 4


class Gauge(NamedTuple):
    tensor: str
    what: str
    partner: str = ""
    """If given, the logits are not seen, and their size is estimated from those of the two."""
    factor: float = 1.0


def find_gauges(step: Step) -> list[Gauge]:
    outputs, weights = step.select("outputs/*"), step.select("weights/*")
    shapes = [weights.info(name).shape for name in weights.names]
    widths = {shape[0] for shape in shapes if len(shape) == 1}
    has_pictures = any(len(shape) > 2 for shape in shapes)
    normed = {NORMED.sub("", name) for name in outputs.names if NORMED.search(name)}
    model_output = _model_output(step, outputs)
    gauges = []
    for name in outputs.names:
        shape = outputs.info(name).shape
        is_square = len(shape) > 2 and shape[-1] == shape[-2] > 1
        is_attention = is_square and not has_pictures and shape[-1] not in widths
        if name == model_output:
            gauges.append(Gauge(name, "output"))
        elif is_attention or (is_square and SCORES.search(name)):
            gauges.append(Gauge(name, "attention"))
        elif name.rpartition(".")[0] in normed:
            continue
        elif FUSED.search(name):
            gauges.append(Gauge(name, "attention", name, OVER_PRODUCT))
        elif (query := QUERY.search(name)) and (
            key := QUERY.sub(KEY_OF[query[1]], name)
        ) in outputs:
            gauges.append(Gauge(name, "attention", key, OVER_PRODUCT))
    for name, shape in zip(weights.names, shapes, strict=True):
        if FUSED_WEIGHT.search(name) and shape:  # its inputs are taken to be normalised
            gauges.append(Gauge(name, "attention", name, OVER_PRODUCT * shape[-1]))
    seen = tuple(f"{gauge.tensor}." for gauge in gauges if not gauge.partner)
    return [gauge for gauge in gauges if not (gauge.partner and gauge.tensor.startswith(seen))]


def _model_output(step: Step, outputs: Stats) -> str | None:
    """If it is for classes. A regression's output may rightly grow to any size."""
    named = [name for name in outputs.names if name.endswith(":logits")]
    last = outputs.names[outputs.order[0].argmax()] if outputs.names.size else None
    name = named[-1] if named else last
    if name is None or outputs.info(name).shape[-1:] < (FEWEST_CLASSES,):
        return None
    inputs = step.select("inputs/*")
    has_labels = any("int" in inputs.info(each).dtype for each in inputs.names)
    target = inputs.info("inputs/target").dtype if "inputs/target" in inputs else "int"
    return name if named or (has_labels and "int" in target) else None


def read(step: Step, gauges: list[Gauge]) -> np.ndarray:
    """The size of each one's largest logit, on the rank where it is least. NaN if it is unread."""
    stats = step.stats
    if not gauges or not stats.names.size:
        return np.full(len(gauges), np.nan)
    column_of = {name: column for column, name in enumerate(stats.names)}
    own = np.array([column_of.get(gauge.tensor, -1) for gauge in gauges])
    partners = np.array([column_of.get(gauge.partner, -1) for gauge in gauges])
    factors = np.array([gauge.factor for gauge in gauges])
    is_estimated = np.array([bool(gauge.partner) for gauge in gauges])
    with np.errstate(all="ignore"):
        usual = stats.l2 / np.sqrt(stats.count)
        estimated = factors * usual[:, own] * usual[:, partners]
    seen = np.abs(stats.max[:, own])  # the smallest value may be a mask's
    is_read = (own >= 0) & ((partners >= 0) | ~is_estimated)
    sizes = np.fmin.reduce(np.where(is_estimated, estimated, seen), axis=0)
    return np.where(is_read, sizes, np.nan)
