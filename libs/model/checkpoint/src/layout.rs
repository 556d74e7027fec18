//! The tensors that a network needs.

use crate::{Decoder, DecoderLayer, Dense, EncoderLayer, FeedForward, Mixer, Mlp, Network, Norm};

/// Matrices that an engine multiplies in one operation, so they are quantized alike. They either read the same input,
/// or have the same role in each of a layer's experts.
pub type Stack<'a> = Vec<&'a Dense>;

/// The two stacks of a mixer or a feed-forward part: its input projections, and its projection back to the residual
/// stream.
pub type ResidualBlock<'a> = [Stack<'a>; 2];

impl Mixer {
    pub(crate) fn block(&self) -> ResidualBlock<'_> {
        match self {
            Self::Attention(attention) => [attention.qkv.iter().collect(), vec![&attention.out]],
            Self::DeltaNet(net) => [net.projections.iter().collect(), vec![&net.out]],
        }
    }

    fn control_matrices(&self) -> &[Dense] {
        match self {
            Self::Attention(_) => &[],
            Self::DeltaNet(net) => &net.rates,
        }
    }

    fn norms(&self) -> &[Norm] {
        match self {
            Self::Attention(attention) => attention.head_norms.as_ref().map_or(&[], |norms| norms),
            Self::DeltaNet(net) => std::slice::from_ref(&net.norm),
        }
    }

    /// Its small tensors other than norms and biases.
    fn vectors(&self) -> Vec<(String, Vec<usize>)> {
        match self {
            Self::Attention(_) => Vec::new(),
            Self::DeltaNet(net) => vec![
                (net.convolution.clone(), vec![net.shape.channels(), 1, net.shape.taps]),
                (net.log_decay.clone(), vec![net.shape.value_heads]),
                (net.decay_bias.clone(), vec![net.shape.value_heads]),
            ],
        }
    }
}

impl FeedForward {
    fn blocks(&self) -> Vec<ResidualBlock<'_>> {
        match self {
            Self::Mlp(mlp) => vec![mlp.block()],
            Self::Experts(mixture) => {
                let routed =
                    [0, 1].map(|side| mixture.experts.iter().flat_map(|mlp| mlp.block()[side].clone()).collect());
                [routed].into_iter().chain(mixture.shared.iter().map(|shared| shared.mlp.block())).collect()
            }
        }
    }

    fn control_matrices(&self) -> Vec<&Dense> {
        match self {
            Self::Mlp(_) => Vec::new(),
            Self::Experts(mixture) => {
                [&mixture.router].into_iter().chain(mixture.shared.iter().flat_map(|shared| &shared.gate)).collect()
            }
        }
    }
}

impl Mlp {
    pub(crate) fn block(&self) -> ResidualBlock<'_> {
        [self.gate.iter().chain([&self.up]).collect(), vec![&self.down]]
    }
}

impl DecoderLayer {
    fn blocks(&self) -> impl Iterator<Item = ResidualBlock<'_>> {
        [self.mixer.block()].into_iter().chain(self.feed_forward.blocks())
    }
}

impl EncoderLayer {
    fn blocks(&self) -> [ResidualBlock<'_>; 2] {
        [[self.qkv.iter().collect(), vec![&self.attention_out]], self.mlp.block()]
    }
}

impl Decoder {
    /// The small matrices that steer a layer, such as routers. They belong to no block, and stay in floats.
    fn control_matrices(&self) -> impl Iterator<Item = &Dense> {
        self.layers
            .iter()
            .flat_map(|layer| layer.mixer.control_matrices().iter().chain(layer.feed_forward.control_matrices()))
    }
}

impl Network {
    pub fn blocks(&self) -> Vec<ResidualBlock<'_>> {
        match self {
            Self::Decoder(decoder) => decoder.layers.iter().flat_map(DecoderLayer::blocks).collect(),
            Self::Encoder(encoder) => encoder.layers.iter().flat_map(EncoderLayer::blocks).collect(),
        }
    }

    pub fn has_experts(&self) -> bool {
        let is_mixture = |layer: &DecoderLayer| matches!(layer.feed_forward, FeedForward::Experts(_));
        matches!(self, Self::Decoder(decoder) if decoder.layers.iter().any(is_mixture))
    }

    pub fn embedding(&self) -> &Dense {
        match self {
            Self::Decoder(decoder) => &decoder.embedding,
            Self::Encoder(encoder) => &encoder.embedding,
        }
    }

    /// The matrix that gives the logits. The embedding stands in for a head that is tied or cut off.
    pub fn head(&self) -> &Dense {
        match self {
            Self::Decoder(decoder) => decoder.head.as_ref().unwrap_or(&decoder.embedding),
            Self::Encoder(encoder) => encoder.head.as_ref().map_or(&encoder.embedding, |head| &head.classifier),
        }
    }

    /// The matrices outside the blocks, such as embeddings, heads and routers.
    pub fn outer_matrices(&self) -> Vec<&Dense> {
        let mut all = Vec::new();
        match self {
            Self::Decoder(decoder) => {
                all.push(&decoder.embedding);
                all.extend(&decoder.head);
                all.extend(&decoder.position_embedding);
                all.extend(decoder.control_matrices());
            }
            Self::Encoder(encoder) => {
                all.push(&encoder.embedding);
                all.extend(&encoder.positions);
                all.extend(encoder.head.iter().flat_map(|head| [&head.dense, &head.classifier]));
                all.extend(&encoder.segments);
            }
        }
        all
    }

    /// Every stack, and whether it is inside a block.
    pub fn stacks(&self) -> impl Iterator<Item = (Stack<'_>, bool)> {
        let outer = self.outer_matrices().into_iter().map(|dense| (vec![dense], false));
        outer.chain(self.blocks().into_iter().flatten().map(|stack| (stack, true)))
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Dense> {
        self.outer_matrices().into_iter().chain(self.blocks().into_iter().flatten().flatten())
    }

    fn norms(&self) -> Vec<&Norm> {
        let mut all = Vec::new();
        match self {
            Self::Decoder(decoder) => {
                all.push(&decoder.norm);
                for layer in &decoder.layers {
                    all.extend([&layer.before_mixer, &layer.before_feed_forward]);
                    all.extend(layer.mixer.norms().iter().chain(&layer.after_mixer).chain(&layer.after_feed_forward));
                }
            }
            Self::Encoder(encoder) => {
                all.push(&encoder.embedding_norm);
                for layer in &encoder.layers {
                    let norms = [&layer.before_attention, &layer.after_attention, &layer.before_mlp, &layer.after_mlp];
                    all.extend(norms.into_iter().flatten());
                }
                all.extend(encoder.norm.iter().chain(encoder.head.iter().flat_map(|head| &head.norm)));
            }
        }
        all
    }

    /// The names of all the network's tensors, as an unquantized checkpoint stores them.
    pub(crate) fn tensor_names(&self) -> Vec<String> {
        self.matrices().map(Dense::weight).chain(self.vectors().into_iter().map(|(name, _)| name)).collect()
    }

    /// The name and shape of each tensor that is not a matrix, such as a bias or a norm's weight.
    pub fn vectors(&self) -> Vec<(String, Vec<usize>)> {
        let mut all: Vec<_> = self.matrices().filter_map(|dense| Some((dense.bias()?, vec![dense.rows]))).collect();
        for norm in self.norms() {
            all.extend([norm.weight()].into_iter().chain(norm.bias()).map(|name| (name, vec![norm.size])));
        }
        if let Self::Decoder(decoder) = self {
            all.extend(decoder.layers.iter().flat_map(|layer| layer.mixer.vectors()));
        }
        all
    }
}
