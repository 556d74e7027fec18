//! What the families make of configs and files that the recorded checkpoints do not cover.

use gauntlet_testkit::{TinyModel, recorded_model};
use serde_json::{Value, json};

use crate::*;

fn config_of(name: &str) -> Value {
    Checkpoint::open(&recorded_model(name)).unwrap().listing().config().unwrap()
}

fn attentions(architecture: &Architecture) -> Vec<&SelfAttention> {
    let Network::Decoder(decoder) = &architecture.network else { panic!("it is an encoder") };
    let attention =
        |layer| if let &DecoderLayer { mixer: Mixer::Attention(ref it), .. } = layer { Some(it) } else { None };
    decoder.layers.iter().filter_map(attention).collect()
}

#[test]
fn gemma_3_as_published_has_defaults_two_ropes_and_windowed_tables() {
    let architecture = Architecture::parse(&json!({
        "architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240,
        "num_hidden_layers": 34, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024,
    }))
    .unwrap();
    assert_eq!((architecture.vocabulary(), architecture.context), (262_208, 131_072));
    let [local, global] = [4, 5].map(|layer| attentions(&architecture)[layer]);
    assert_eq!((local.params.window, global.params.window), (Some(1024), None));
    for (attention, expected) in [(local, 0.01), (global, 0.001 / 8.0)] {
        assert!((attention.rope.as_ref().unwrap().frequencies[64] / expected - 1.0).abs() < 1e-5);
    }

    let plan = architecture.network.cache_plan();
    assert_eq!(plan.kv_groups, [KvCacheGroup { heads: Heads { queries: 8, keys: 4, size: 256 }, layers: 5 }]);
    assert_eq!(plan.windowed, Some(WindowedTables { count: 6, window: 1024 }));
    let places =
        std::collections::BTreeSet::from_iter(plan.places.iter().map(|place| (place.windowed_table, place.layer)));
    assert!(places.len() == 34 && places.iter().all(|(_, layer)| *layer < 5));
}

#[test]
fn a_hybrid_keeps_keys_only_for_its_attention_layers() {
    let plan = Checkpoint::open(&recorded_model("qwen3.5")).unwrap().network().cache_plan();
    assert_eq!((plan.kv_groups[0].layers, plan.state_groups[0].layers, plan.windowed), (1, 2, None));
}

#[test]
fn a_multimodal_checkpoint_is_its_text_model_and_says_that_the_rest_is_left_out() {
    for (name, class) in [
        ("qwen3.5", "Qwen3_5ForCausalLM"),
        ("qwen3.5-reward", "Qwen3_5TextForSequenceClassification"),
        ("gemma3-multimodal", "Gemma3ForCausalLM"),
        ("mistral-small-3", "MistralForCausalLM"),
        ("ministral3", "Ministral3ForCausalLM"),
    ] {
        let checkpoint = Checkpoint::open(&recorded_model(name)).unwrap();
        assert_eq!(checkpoint.architecture().name, class);
        assert!(matches!(&checkpoint.listing().warnings[..], [only] if only.contains("vision")), "{name}");
    }
}

#[test]
fn a_multimodal_config_with_an_unknown_or_absent_text_model_is_refused() {
    for (text_config, named) in
        [(json!({"model_type": "llama4"}), "text_config.model_type"), (json!(null), "text_config")]
    {
        let model = TinyModel::recorded("mistral-small-3");
        model.set("config.json", "text_config", text_config);
        assert!(Checkpoint::open(model.path()).unwrap_err().to_string().contains(named));
    }
}

#[test]
fn a_field_that_cannot_be_served_is_named() {
    for (name, field, value) in [
        ("mixtral", "num_experts_per_tok", json!(6)),
        ("mixtral", "num_local_experts", json!(1 << 20)),
        ("granite", "residual_multiplier", json!(0)),
        ("gemma3", "attn_logit_softcapping", json!(50)),
        ("gemma3", "sliding_window", json!(null)),
        ("gemma3", "rope_parameters", json!({"rope_type": "default", "rope_theta": 5})),
        ("smollm3", "no_rope_layers", json!([1])),
        ("ministral3", "rope_parameters", json!({"rope_type": "default"})),
        ("qwen3.5", "linear_num_value_heads", json!(3)),
        ("qwen3.5", "linear_conv_kernel_dim", json!(0)),
        ("qwen3.5", "layer_types", json!(["mamba", "mamba", "mamba"])),
        ("qwen3.5", "hidden_act", json!("gelu")),
    ] {
        let mut config = config_of(name);
        config[field] = value;
        assert!(Architecture::parse(&config).unwrap_err().to_string().contains(field), "{name}: {field}");
    }
}

#[test]
fn fused_experts_must_be_as_many_and_as_wide_as_the_config_says() {
    for (field, value) in [("num_local_experts", 4), ("num_local_experts", 6), ("intermediate_size", 18)] {
        let model = TinyModel::recorded("granite-moe");
        model.set("config.json", field, json!(value));
        assert!(matches!(Checkpoint::open(model.path()), Err(Error::Tensor { .. })), "{field} {value}");
    }
}
