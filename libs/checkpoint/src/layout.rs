//! The tensors that a network needs.

use crate::{DecoderLayer, Dense, EncoderLayer, Network, Norm, Positions};

#[derive(Clone, Debug)]
pub struct TensorSpec {
    pub name: String,
    /// Rows, then columns, however it is stored.
    pub shape: Vec<usize>,
    pub quantizable: bool,
    pub(crate) transposed: bool,
}

impl DecoderLayer {
    pub fn matrices(&self) -> impl Iterator<Item = &Dense> {
        self.qkv.iter().chain([&self.attention_out]).chain(&self.mlp.gate).chain([&self.mlp.up, &self.mlp.down])
    }
}

impl EncoderLayer {
    pub fn matrices(&self) -> impl Iterator<Item = &Dense> {
        self.qkv.iter().chain([&self.attention_out, &self.mlp.up, &self.mlp.down])
    }
}

impl Network {
    fn matrices(&self) -> Vec<&Dense> {
        let mut all = Vec::new();
        match self {
            Self::Decoder(decoder) => {
                all.push(&decoder.embedding);
                all.extend(&decoder.head);
                if let Positions::Learned(table) = &decoder.positions {
                    all.push(table);
                }
                all.extend(decoder.layers.iter().flat_map(DecoderLayer::matrices));
            }
            Self::Encoder(encoder) => {
                all.extend([&encoder.embedding, &encoder.positions, &encoder.pooler, &encoder.head]);
                all.extend(&encoder.segments);
                all.extend(encoder.layers.iter().flat_map(EncoderLayer::matrices));
            }
        }
        all
    }

    fn norms(&self) -> Vec<&Norm> {
        let mut all = Vec::new();
        match self {
            Self::Decoder(decoder) => {
                all.push(&decoder.norm);
                for layer in &decoder.layers {
                    all.extend([&layer.before_attention, &layer.before_mlp]);
                    all.extend(layer.head_norms.iter().flatten().chain(&layer.after_attention).chain(&layer.after_mlp));
                }
            }
            Self::Encoder(encoder) => {
                all.push(&encoder.embedding_norm);
                all.extend(encoder.layers.iter().flat_map(|layer| [&layer.after_attention, &layer.after_mlp]));
            }
        }
        all
    }

    pub fn tensors(&self) -> Vec<TensorSpec> {
        let vector = |name, size| TensorSpec { name, shape: vec![size], quantizable: false, transposed: false };
        let mut tensors = Vec::new();
        for dense @ &Dense { rows, columns, quantizable, transposed, .. } in self.matrices() {
            tensors.push(TensorSpec { name: dense.weight(), shape: vec![rows, columns], quantizable, transposed });
            tensors.extend(dense.bias().map(|name| vector(name, rows)));
        }
        for norm in self.norms() {
            tensors.extend([norm.weight()].into_iter().chain(norm.bias()).map(|name| vector(name, norm.size)));
        }
        tensors
    }
}

/// The names that a tensor may have in a file, the usual one first. Early GPT-2 checkpoints leave out the base
/// model's prefix, and early BERT ones spell a norm's parameters as TensorFlow did.
pub(crate) fn spellings(name: &str) -> impl Iterator<Item = String> {
    let renamed = |from, to: &str| name.strip_suffix(from).map(|start| format!("{start}{to}"));
    let older = [
        name.strip_prefix("transformer.").map(str::to_owned),
        renamed("LayerNorm.weight", "LayerNorm.gamma"),
        renamed("LayerNorm.bias", "LayerNorm.beta"),
    ];
    [name.to_owned()].into_iter().chain(older.into_iter().flatten())
}
