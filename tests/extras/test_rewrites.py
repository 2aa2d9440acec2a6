"""Rewrites with one mistake each, and right ones. A language model wrote and labelled them.

Those of `parts` were written to develop the matching, and the others without sight of opdiff.
"""

import inspect

import pytest

from tests.answers import (
    more_rewrites_right,
    more_rewrites_wrong,
    parts_right,
    parts_wrong,
    rewrites_right,
    rewrites_wrong,
    serving_right,
    serving_wrong,
)
from tests.explaining import at, places, rows
from tests.pairs import ANOTHER_LINE, assert_lines

MISSED = {
    "rewrites.chunked_retention_carry",
    "rewrites.label_smoothing_mass",
    "rewrites.last_token_pooling_left_padding",
    "rewrites.momentum_buffer_alias",
    "rewrites.pooling_mixer_borders",
    "more_rewrites.advantages_from_lambda_returns",
    "more_rewrites.chunkwise_retention",
    "more_rewrites.ddim_as_euler",
    "more_rewrites.detection_matching_cost",
    "more_rewrites.distillation_objective",
    "more_rewrites.fused_projection_with_head_norms",
    "more_rewrites.sharded_batch_norm_training",
    "more_rewrites.split_key_attention",
    "more_rewrites.timestep_conditioned_block",
    "more_rewrites.upsampler_by_zero_stuffing",
    "serving.alibi_extra_slopes_for_six_heads",
    "serving.convolution_reads_padding",
    "serving.data_parallel_mean_of_means",
    "serving.decode_position_from_padded_length",
    "serving.interpolated_positions_floored",
    "serving.local_and_global_layers_swapped",
    "serving.packed_boundary_token_in_previous_document",
    "serving.paged_cache_writes_to_logical_page",
    "serving.replicated_kv_head_on_wrong_rank",
    "serving.row_parallel_bias_added_by_every_rank",
    "serving.second_choices_reuse_buffer_slots",
    "serving.sliding_cache_keeps_one_too_many",
    "serving.soft_cap_applied_over_the_mask",
    "serving.top_k_weights_not_renormalised",
    "parts.cache_ring_slot_clamped",
    "parts.mask_added_before_soft_cap",
    "parts.mask_local_and_global_layers_swapped",
    "parts.optimiser_decay_chained_before_adam",
    "parts.position_alibi_extra_slopes",
    "parts.position_learned_offset_dropped",
    "parts.routing_gates_not_renormalised",
    "parts.sharding_kv_heads_replicated_round_robin",
    "parts.sharding_replicas_average_their_means",
}


def cases(*modules):
    for module in modules:
        for name, one in inspect.getmembers(module, inspect.isfunction):
            if one.__module__ == module.__name__ and not name.startswith("_"):
                name = f"{module.__name__.rpartition('.')[2].rpartition('_')[0]}.{name}"
                yield pytest.param(one, id=name, marks=[ANOTHER_LINE] * (name in MISSED))


def findings(case):
    (fn, args), baseline = case()
    return rows(fn, *args, baseline=baseline)


@pytest.mark.parametrize("case", list(cases(rewrites_wrong, more_rewrites_wrong, serving_wrong, parts_wrong)))
def test_a_mistake_is_found_and_its_line_is_first(case):
    found = [one for one in findings(case) if one["verdict"] != "unchecked"]
    assert found
    assert_lines(places(found)[0] == at(case), places(found))


@pytest.mark.parametrize("case", list(cases(rewrites_right, more_rewrites_right, serving_right, parts_right)))
def test_a_right_rewrite_is_quiet(case):
    assert findings(case) == []
