"""Rewrites with one mistake each, and right ones. A language model wrote and labelled them.

Those of `parts` were written to develop the matching, and the others without sight of opdiff.
"""

import inspect

import pytest

from tests.answers import (
    engines_right,
    engines_wrong,
    more_rewrites_right,
    more_rewrites_wrong,
    optimised_right,
    optimised_wrong,
    parts_right,
    parts_wrong,
    rewrites_right,
    rewrites_wrong,
    serving_right,
    serving_wrong,
)
from tests.explaining import at, places, rows
from tests.pairs import ANOTHER_LINE, assert_lines

WRONG = rewrites_wrong, more_rewrites_wrong, optimised_wrong, serving_wrong, engines_wrong, parts_wrong
RIGHT = rewrites_right, more_rewrites_right, optimised_right, serving_right, engines_right, parts_right
MISSED = {
    "rewrites.label_smoothing_mass",
    "rewrites.packed_int4_nibble_order",
    "rewrites.pooling_mixer_borders",
    "more_rewrites.distillation_objective",
    "more_rewrites.squashed_gaussian_policy",
    "more_rewrites.timestep_conditioned_block",
    "more_rewrites.upsampler_by_zero_stuffing",
    "optimised.batched_window_attention",
    "optimised.edge_list_graph_convolution",
    "optimised.gaussian_process_posterior",
    "optimised.pairwise_generalised_iou",
    "optimised.quantum_state_fidelity",
    "optimised.single_table_factorisation_machine",
    "optimised.split_kv_decoding",
    "serving.convolution_reads_padding",
    "serving.data_parallel_mean_of_means",
    "serving.decode_position_from_padded_length",
    "serving.local_and_global_layers_swapped",
    "serving.paged_cache_writes_to_logical_page",
    "serving.replicated_kv_head_on_wrong_rank",
    "serving.second_choices_reuse_buffer_slots",
    "serving.sliding_cache_keeps_one_too_many",
    "serving.top_k_weights_not_renormalised",
    "engines.decode_with_growing_cache",
    "engines.jax_backward_rnn_with_padding",
    "engines.jax_flattened_top2",
    "engines.jax_prefix_lm",
    "engines.jax_ring_buffer_decode",
    "engines.jax_softcapped_attention",
    "engines.left_padded_learned_positions",
    "engines.load_balancing_loss",
    "engines.padded_convolution_stack",
    "engines.padded_sequence_logprobs",
    "engines.speculative_rollback",
    "parts.cache_ring_slot_clamped",
    "parts.mask_local_and_global_layers_swapped",
    "parts.optimiser_decay_chained_before_adam",
    "parts.padding_leaks_through_convolution",
    "parts.position_alibi_extra_slopes",
    "parts.position_learned_offset_dropped",
    "parts.position_rope_scaling_blend_reversed",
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


@pytest.mark.parametrize("case", list(cases(*WRONG)))
def test_a_mistake_is_found_and_its_line_is_first(case):
    found = [one for one in findings(case) if one["verdict"] != "unchecked"]
    assert found
    assert_lines(places(found)[0] == at(case), places(found))


@pytest.mark.parametrize("case", list(cases(*RIGHT)))
def test_a_right_rewrite_is_quiet(case):
    assert findings(case) == []
