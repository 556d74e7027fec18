//! A trained head: from a passage's pooled states to its score. Training and serving share this arithmetic.

use std::collections::HashSet;

use gauntlet_checkpoint::{Error, HeadConfig, TrainedHead};
use gauntlet_text::{Passage, Segment};

use super::Pooling;

/// See [`surface`].
pub const SURFACE_FEATURES: usize = 4;
/// The names of each layer's tensors in the head's file.
const TENSORS: [[&str; 2]; 2] = [["0.weight", "0.bias"], ["1.weight", "1.bias"]];

/// Features that a mean of hidden states would blur. The first three are the shares of the reply's token pairs that
/// repeat the message, the rest of the context, and the reply itself. The last is the log of the reply's length.
pub fn surface(passage: &Passage) -> [f32; SURFACE_FEATURES] {
    let pairs = |segment: Segment| {
        let tokens = passage.tokens.iter().zip(&passage.segments).filter(|(_, it)| **it == segment as u32);
        let bounded = Vec::from_iter([None].into_iter().chain(tokens.map(|(&token, _)| Some(token))).chain([None]));
        Vec::from_iter(bounded.windows(2).map(|pair| [pair[0], pair[1]]))
    };
    let reply = pairs(Segment::Reply);
    let share = |count: usize| count as f32 / reply.len() as f32;
    let [message, context] = [Segment::Message, Segment::Context].map(|segment| {
        let known = HashSet::<_>::from_iter(pairs(segment));
        share(reply.iter().filter(|pair| known.contains(*pair)).count())
    });
    // The shares are cubed, because a natural reply reuses a few words and only a copy reuses most of them.
    let [message, context, own] =
        [message, context, 1.0 - share(HashSet::<_>::from_iter(&reply).len())].map(|it| it.powi(3));
    [message, context, own, (reply.len() as f32).ln()]
}

/// Standardises a passage's inputs (its pooled states, then its surface features) as they were in training.
#[derive(Clone)]
pub struct Standardiser {
    /// The size of one hidden state.
    pub width: usize,
    pub mean: Vec<f32>,
    pub scale: Vec<f32>,
}

impl Standardiser {
    pub fn size(&self) -> usize {
        self.mean.len() + self.states() / Pooling::COUNT
    }

    fn states(&self) -> usize {
        self.mean.len() - SURFACE_FEATURES
    }

    /// Returns the standardised inputs, followed by each layer's message state times its reply state. That product
    /// shows whether the reply fits the message.
    pub fn features(&self, mut inputs: Vec<f32>) -> Vec<f32> {
        inputs
            .iter_mut()
            .zip(&self.mean)
            .zip(&self.scale)
            .for_each(|((input, mean), scale)| *input = (*input - mean) * scale);
        let mut products = Vec::with_capacity(self.size() - inputs.len());
        for layer in inputs[..self.states()].chunks(Pooling::COUNT * self.width) {
            let [message, reply] =
                [Pooling::Message, Pooling::Reply].map(|pool| &layer[pool as usize * self.width..][..self.width]);
            products.extend(message.iter().zip(reply).map(|(a, b)| a * b));
        }
        inputs.extend(products);
        inputs
    }
}

#[derive(Clone)]
pub struct HeadLayer {
    /// Row-major, with one row for each output.
    pub weights: Vec<f32>,
    pub biases: Vec<f32>,
}

impl HeadLayer {
    pub fn apply(&self, inputs: &[f32]) -> Vec<f32> {
        self.weights.chunks(inputs.len()).zip(&self.biases).map(|(row, bias)| dot(row, inputs) + bias).collect()
    }
}

/// Keeps 16 separate sums, so that the compiler can hold them in one vector register.
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, rest_of_a), (b, rest_of_b), mut sums) = (a.as_chunks::<16>(), b.as_chunks::<16>(), [0.0; 16]);
    a.iter().zip(b).for_each(|(a, b)| sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]));
    sums.into_iter().chain(rest_of_a.iter().zip(rest_of_b).map(|(a, b)| a * b)).sum()
}

#[derive(Clone)]
pub struct ScorerHead {
    pub standardiser: Standardiser,
    /// There is one layer, or two with a ReLU between them. The last layer has a single output.
    pub layers: Vec<HeadLayer>,
}

impl ScorerHead {
    pub fn read(file: &TrainedHead, width: usize) -> Result<Self, Error> {
        let tensor = |name: &str, size: usize| match file.tensor(name)? {
            values if values.len() == size => Ok(values.to_vec()),
            values => {
                Err(Error::Unsupported(format!("the head's {name} has {} values, and must have {size}", values.len())))
            }
        };
        let size = file.config.layers.len() * Pooling::COUNT * width + SURFACE_FEATURES;
        let standardiser = Standardiser { width, mean: tensor("mean", size)?, scale: tensor("scale", size)? };
        let hidden = file.tensor(TENSORS[1][0]).ok().map(|weights| weights.len().max(1));
        let sizes = Vec::from_iter([standardiser.size()].into_iter().chain(hidden).chain([1]));
        let dense = |(sizes, [weights, biases]): (&[usize], [&str; 2])| {
            Ok(HeadLayer { weights: tensor(weights, sizes[0] * sizes[1])?, biases: tensor(biases, sizes[1])? })
        };
        Ok(Self { standardiser, layers: sizes.windows(2).zip(TENSORS).map(dense).collect::<Result<_, Error>>()? })
    }

    pub fn file(&self, config: &HeadConfig) -> Result<TrainedHead, Error> {
        let mut tensors = vec![("mean", &*self.standardiser.mean), ("scale", &self.standardiser.scale)];
        for (layer, [weights, biases]) in self.layers.iter().zip(TENSORS) {
            tensors.extend([(weights, &*layer.weights), (biases, &layer.biases)]);
        }
        TrainedHead::new(config, &tensors)
    }

    /// Makes a linear head subtract `penalty` × ln(the reply's length) from each score.
    pub fn penalise_length(&mut self, penalty: f32) {
        let length = self.standardiser.scale.len() - 1;
        if self.standardiser.scale[length] > 0.0 {
            self.layers[0].weights[length] -= penalty / self.standardiser.scale[length];
        }
    }

    /// Returns the input of each layer, followed by the score.
    pub fn activations(&self, features: Vec<f32>) -> Vec<Vec<f32>> {
        let mut all = vec![features];
        for (place, layer) in self.layers.iter().enumerate() {
            let floor = if place + 1 < self.layers.len() { 0.0 } else { f32::NEG_INFINITY };
            all.push(
                layer.apply(&all[place]).into_iter().map(|value| if value < floor { floor } else { value }).collect(),
            );
        }
        all
    }

    pub fn score(&self, inputs: Vec<f32>) -> f32 {
        self.activations(self.standardiser.features(inputs))[self.layers.len()][0]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_surface_shows_an_echo_a_recital_and_a_loop() {
        let of = |reply: &[u32]| {
            let segments = [[Segment::Context as u32; 3], [Segment::Message as u32; 3]].concat();
            let segments = [segments, vec![Segment::Reply as u32; reply.len()]].concat();
            surface(&Passage { tokens: [&[1, 2, 3, 4, 5, 6], reply].concat(), segments })
        };
        assert_eq!(of(&[4, 5, 6]), [1.0, 0.0, 0.0, 4_f32.ln()]);
        assert_eq!(of(&[1, 2, 3])[..3], [0.0, 1.0, 0.0]);
        assert_eq!(of(&[9; 7])[..3], [0.0, 0.0, 0.625_f32.powi(3)]);
        assert_eq!(of(&[]), [0.0; SURFACE_FEATURES]);
    }
}
