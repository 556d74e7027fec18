//! The least bytes and multiply-adds that a phase needs. Norms, activations and sampling are not counted.

use gauntlet_checkpoint::{Checkpoint, Dense, FeedForward, Heads, Mixer, Network};

use gauntlet_checkpoint::quantization::Profile;
use gauntlet_cuda::Footprint;

use super::Roofline;

#[derive(Clone, Copy)]
pub struct Cost {
    bytes: f64,
    with_weights: f64,
    in_attention: f64,
    profile: Profile,
}

impl Cost {
    /// Returns the least possible time in seconds, and whether memory or arithmetic sets it.
    pub fn least_time(self, roofline: Roofline) -> (f64, &'static str) {
        let [with_weights, in_attention] = roofline.rates(self.profile);
        let arithmetic = self.with_weights / with_weights + self.in_attention / in_attention;
        let memory = self.bytes / roofline.read_bytes_per_second;
        if memory > arithmetic { (memory, "memory") } else { (arithmetic, "arithmetic") }
    }
}

/// An attention layer's heads, and the most positions that a token sees in it.
type AttentionLayer = (Heads, usize);

pub struct Costs {
    causal: bool,
    layers: f64,
    attentions: Vec<AttentionLayer>,
    /// The numbers in one sequence's recurrent states.
    state_floats: f64,
    /// The weights of the layers that every token uses.
    dense_weights: f64,
    /// For each mixture, its experts' weights and the share of them that one token uses.
    mixtures: Vec<(f64, f64)>,
    head_weights: f64,
    bytes_per_weight: f64,
    key_bytes: f64,
    profile: Profile,
}

/// One step of the model.
struct Pass {
    tokens: usize,
    sequences: usize,
    /// The positions that a token sees on average, and those that are read from the cache.
    seen: usize,
    keys_read: usize,
    outputs: usize,
}

impl Costs {
    pub fn new((checkpoint, profile): (&Checkpoint, Profile), on_gpu: bool) -> Self {
        let (architecture, size) = (checkpoint.architecture(), |dense: &Dense| (dense.rows * dense.columns) as f64);
        let (mut attentions, mut mixtures, mut state_floats) = (Vec::new(), Vec::new(), 0);
        let layers = match &architecture.network {
            Network::Encoder(encoder) => {
                let window =
                    |reach: Option<usize>| reach.map_or(usize::MAX, |it| it.saturating_mul(2).saturating_add(1));
                attentions.extend(encoder.layers.iter().map(|layer| (encoder.heads, window(layer.reach))));
                encoder.layers.len()
            }
            Network::Decoder(decoder) => {
                for layer in &decoder.layers {
                    match &layer.mixer {
                        Mixer::Attention(it) => attentions.push((it.heads, it.params.window.unwrap_or(usize::MAX))),
                        Mixer::DeltaNet(net) => state_floats += net.shape.key_size * net.shape.value_width(),
                    }
                    if let FeedForward::Experts(mixture) = &layer.feed_forward {
                        let matrices =
                            mixture.experts.iter().flat_map(|mlp| mlp.gate.iter().chain([&mlp.up, &mlp.down]));
                        let share = mixture.routing.top_k as f64 / mixture.experts.len() as f64;
                        mixtures.push((matrices.map(size).sum(), share));
                    }
                }
                decoder.layers.len()
            }
        };
        let in_layers: f64 = architecture.network.blocks().into_iter().flatten().flatten().map(size).sum();
        let on_device = || Footprint::of([(checkpoint, profile)]).weights as u64;
        let weight_bytes = if on_gpu { on_device() } else { profile.size_of(checkpoint) };
        Self {
            causal: architecture.is_causal(),
            layers: layers as f64,
            attentions,
            state_floats: state_floats as f64,
            dense_weights: in_layers - mixtures.iter().map(|(weights, _)| weights).sum::<f64>(),
            mixtures,
            head_weights: size(architecture.network.head()),
            bytes_per_weight: weight_bytes as f64 / checkpoint.parameters() as f64,
            key_bytes: if profile == Profile::None && !on_gpu { 4.0 } else { 2.0 },
            profile,
        }
    }

    /// Only the last token goes through the last layer, so that layer is not counted.
    pub fn prefill(&self, cached: usize, tokens: usize) -> Cost {
        let seen = if self.causal { cached + tokens / 2 } else { tokens };
        self.cost(1, self.layers - 1.0, Pass { tokens, sequences: 1, seen, keys_read: cached, outputs: 1 })
    }

    /// Each step reads the weights, and the prompt's keys and values, once for all streams.
    pub fn decode(&self, prompt: usize, streams: usize, steps: usize) -> Cost {
        let (seen, keys_read) = (prompt + steps / 2, prompt);
        self.cost(steps, self.layers, Pass { tokens: streams, sequences: streams, seen, keys_read, outputs: streams })
    }

    pub fn classify(&self, context: usize, reply: usize, candidates: usize) -> Cost {
        let (tokens, seen) = if self.causal {
            (context + candidates * reply, context)
        } else {
            (candidates * (context + reply), context + reply)
        };
        self.cost(1, self.layers - 1.0, Pass { tokens, sequences: candidates, seen, keys_read: 0, outputs: 0 })
    }

    fn cost(&self, passes: usize, layers: f64, pass: Pass) -> Cost {
        let of_heads = |count: fn(Heads) -> usize, positions: usize| -> f64 {
            let layer = |&(heads, window): &AttentionLayer| 2 * count(heads) * heads.size * window.min(positions);
            self.attentions.iter().map(layer).sum::<usize>() as f64
        };
        // This takes routing to be even. A model whose tokens agree on their experts reads less.
        let weights_used_by = |tokens: usize| {
            let routed =
                self.mixtures.iter().map(|(weights, share)| weights * (1.0 - (1.0 - share).powi(tokens as i32)));
            self.dense_weights + routed.sum::<f64>()
        };
        let (passes, tokens) = (passes as f64, pass.tokens as f64 * layers / self.layers);
        // A state is read and written once in a pass, and each of its numbers takes three multiply-adds for a token.
        let bytes = (weights_used_by(pass.tokens) + self.head_weights) * self.bytes_per_weight
            + of_heads(|heads| heads.keys, pass.keys_read) * self.key_bytes
            + (2 * pass.sequences * size_of::<f32>()) as f64 * self.state_floats;
        Cost {
            bytes: passes * bytes,
            with_weights: passes * (tokens * weights_used_by(1) + pass.outputs as f64 * self.head_weights),
            in_attention: passes * tokens * (of_heads(|heads| heads.queries, pass.seen) + 3.0 * self.state_floats),
            profile: self.profile,
        }
    }
}
