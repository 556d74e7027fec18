//! The bytes and multiply-adds that a phase cannot do without. Norms, activations and sampling count for nothing.

use gauntlet_checkpoint::{Architecture, Dense, Heads, INT8_GROUP, Network};
use gauntlet_cpu::Limits;

#[derive(Clone, Copy)]
pub struct Cost {
    bytes: f64,
    with_weights: f64,
    in_attention: f64,
    int8: bool,
}

impl Cost {
    /// Its least time in seconds, and what sets it.
    pub fn least_time(self, limits: Limits) -> (f64, &'static str) {
        let rate = if self.int8 { limits.integer_multiply_adds } else { limits.float_multiply_adds };
        let arithmetic = self.with_weights / rate + self.in_attention / limits.float_multiply_adds;
        let memory = self.bytes / limits.bytes_read;
        if memory > arithmetic { (memory, "memory") } else { (arithmetic, "arithmetic") }
    }
}

pub struct Model {
    causal: bool,
    layers: f64,
    heads: Heads,
    /// The most positions that a token sees, on average over the layers.
    window: f64,
    weights_per_layer: f64,
    head_weights: f64,
    int8: bool,
}

impl Model {
    pub fn new(architecture: &Architecture, int8: bool) -> Self {
        let size = |dense: &Dense| (dense.rows * dense.columns) as f64;
        let (causal, layers, heads, windows, head, weights_per_layer) = match &architecture.network {
            Network::Decoder(decoder) => {
                let windows = decoder.layers.iter().filter_map(|layer| layer.attention.window).collect();
                let head = decoder.head.as_ref().unwrap_or(&decoder.embedding);
                (true, decoder.layers.len(), decoder.heads, windows, head, decoder.layers[0].matrices().map(size).sum())
            }
            Network::Encoder(encoder) => (
                false,
                encoder.layers.len(),
                encoder.heads,
                Vec::new(),
                &encoder.head,
                encoder.layers[0].matrices().map(size).sum(),
            ),
        };
        let window =
            (windows.iter().sum::<usize>() + (layers - windows.len()) * architecture.context) as f64 / layers as f64;
        Self { causal, layers: layers as f64, heads, window, weights_per_layer, head_weights: size(head), int8 }
    }

    /// Only the last token needs the last layer.
    pub fn prefill(&self, cached: usize, tokens: usize) -> Cost {
        let seen = if self.causal { cached + tokens / 2 } else { tokens };
        self.cost(1, tokens as f64 * (self.layers - 1.0), seen, 1, cached)
    }

    /// Each step reads the weights, and the prompt's keys and values, once for all streams.
    pub fn decode(&self, prompt: usize, streams: usize, steps: usize) -> Cost {
        self.cost(steps, (streams * steps) as f64 * self.layers, prompt + steps / 2, streams * steps, prompt)
    }

    pub fn classify(&self, context: usize, reply: usize, candidates: usize) -> Cost {
        let (tokens, seen) = if self.causal {
            (context + candidates * reply, context)
        } else {
            (candidates * (context + reply), context + reply)
        };
        self.cost(1, tokens as f64 * (self.layers - 1.0), seen, 0, 0)
    }

    fn cost(&self, passes: usize, token_layers: f64, seen: usize, outputs: usize, keys_read: usize) -> Cost {
        let (weight_bytes, key_bytes) = if self.int8 { (1.0 + 2.0 / INT8_GROUP as f64, 2.0) } else { (2.0, 4.0) };
        let of_heads =
            |heads: usize, positions: usize| (2 * heads * self.heads.size) as f64 * self.window.min(positions as f64);
        let weights = self.layers * self.weights_per_layer + self.head_weights;
        Cost {
            bytes: passes as f64
                * (weights * weight_bytes + self.layers * of_heads(self.heads.keys, keys_read) * key_bytes),
            with_weights: token_layers * self.weights_per_layer + outputs as f64 * self.head_weights,
            in_attention: token_layers * of_heads(self.heads.queries, seen),
            int8: self.int8,
        }
    }
}
