//! The tensors that each architecture needs.

use crate::{Architecture, BertConfig, LlamaConfig};

#[derive(Clone, Debug)]
pub struct TensorSpec {
    pub name: String,
    pub shape: Vec<usize>,
    /// False for vectors and for matrices too small to be worth the loss.
    pub quantizable: bool,
}

fn matrix(module: &str, rows: usize, columns: usize) -> TensorSpec {
    TensorSpec { name: format!("{module}.weight"), shape: vec![rows, columns], quantizable: true }
}

fn small_matrix(module: &str, rows: usize, columns: usize) -> TensorSpec {
    TensorSpec { quantizable: false, ..matrix(module, rows, columns) }
}

fn vector(module: &str, part: &str, length: usize) -> TensorSpec {
    TensorSpec { name: format!("{module}.{part}"), shape: vec![length], quantizable: false }
}

impl Architecture {
    pub fn tensors(&self) -> Vec<TensorSpec> {
        match self {
            Self::Llama(config) => llama(config),
            Self::Bert(config) => bert(config),
        }
    }
}

fn llama(config: &LlamaConfig) -> Vec<TensorSpec> {
    let LlamaConfig { vocabulary, hidden, intermediate, .. } = *config;
    let (queries, keys) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
    let mut tensors = vec![matrix("model.embed_tokens", vocabulary, hidden), vector("model.norm", "weight", hidden)];
    if !config.tied_embeddings {
        tensors.push(matrix("lm_head", vocabulary, hidden));
    }
    for layer in 0..config.layers {
        let module = |name| format!("model.layers.{layer}.{name}");
        tensors.extend([
            vector(&module("input_layernorm"), "weight", hidden),
            matrix(&module("self_attn.q_proj"), queries, hidden),
            matrix(&module("self_attn.k_proj"), keys, hidden),
            matrix(&module("self_attn.v_proj"), keys, hidden),
            matrix(&module("self_attn.o_proj"), hidden, queries),
            vector(&module("post_attention_layernorm"), "weight", hidden),
            matrix(&module("mlp.gate_proj"), intermediate, hidden),
            matrix(&module("mlp.up_proj"), intermediate, hidden),
            matrix(&module("mlp.down_proj"), hidden, intermediate),
        ]);
    }
    tensors
}

fn bert(config: &BertConfig) -> Vec<TensorSpec> {
    let BertConfig { hidden, intermediate, .. } = *config;
    let norm = |module: &str| [vector(module, "weight", hidden), vector(module, "bias", hidden)];
    let mut tensors = vec![
        matrix("bert.embeddings.word_embeddings", config.vocabulary, hidden),
        small_matrix("bert.embeddings.position_embeddings", config.context, hidden),
        small_matrix("bert.embeddings.token_type_embeddings", config.token_types, hidden),
        small_matrix("bert.pooler.dense", hidden, hidden),
        vector("bert.pooler.dense", "bias", hidden),
        small_matrix("classifier", 1, hidden),
        vector("classifier", "bias", 1),
    ];
    tensors.extend(norm("bert.embeddings.LayerNorm"));
    for layer in 0..config.layers {
        let module = |name| format!("bert.encoder.layer.{layer}.{name}");
        for (name, rows, columns) in [
            ("attention.self.query", hidden, hidden),
            ("attention.self.key", hidden, hidden),
            ("attention.self.value", hidden, hidden),
            ("attention.output.dense", hidden, hidden),
            ("intermediate.dense", intermediate, hidden),
            ("output.dense", hidden, intermediate),
        ] {
            tensors.extend([matrix(&module(name), rows, columns), vector(&module(name), "bias", rows)]);
        }
        tensors.extend(norm(&module("attention.output.LayerNorm")));
        tensors.extend(norm(&module("output.LayerNorm")));
    }
    tensors
}
