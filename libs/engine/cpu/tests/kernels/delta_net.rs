use gauntlet_checkpoint::{DeltaNetShape, StateGroup};
use gauntlet_engine::{Backend, DeltaNetInputs, DeltaNetWeights, NormWeights, StateRun};

use crate::{check, random, rows};

const EPSILON: f32 = 0.01;

struct Case {
    shape: DeltaNetShape,
    convolution: Vec<f32>,
    decay: Vec<f32>,
    norm: Vec<f32>,
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

impl Case {
    fn new(shape: DeltaNetShape) -> Self {
        let factors = (0..shape.value_heads).map(|head| -0.02 * 4_f32.powi(head as i32));
        let decay = factors.chain(random(2, shape.value_heads, 1.0)).collect();
        Self {
            shape,
            convolution: random(1, shape.taps * shape.channels(), 1.0),
            decay,
            norm: random(3, shape.value_size, 2.0),
        }
    }

    /// One sequence's outputs, from a zero state.
    fn expected(&self, projected: &[&[f32]], rates: &[&[f32]]) -> Vec<f64> {
        let DeltaNetShape { key_heads, value_heads, key_size, value_size, taps } = self.shape;
        let (channels, mut out) = (self.shape.channels(), Vec::new());
        let mut states = vec![vec![vec![0.0; key_size]; value_size]; value_heads];
        for token in 0..projected.len() {
            let convolved = |start: usize, size: usize| {
                let channel = |at: usize| {
                    let term =
                        |back: usize| projected[token - back][at] * self.convolution[(taps - 1 - back) * channels + at];
                    let sum: f64 = (0..taps.min(token + 1)).map(|back| f64::from(term(back))).sum();
                    sum * sigmoid(sum)
                };
                Vec::from_iter((start..start + size).map(channel))
            };
            let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
            for (head, state) in states.iter_mut().enumerate() {
                let [query, key] = [0, key_heads].map(|first| {
                    let raw = convolved((first + head / (value_heads / key_heads)) * key_size, key_size);
                    Vec::from_iter(raw.iter().map(|it| it / (dot(&raw, &raw) + 1e-6).sqrt()))
                });
                let values = convolved(2 * key_heads * key_size + head * value_size, value_size);
                let step = f64::from(rates[token][value_heads + head] + self.decay[value_heads + head]);
                let decay = (f64::from(self.decay[head]) * step.exp().ln_1p()).exp();
                let read = Vec::from_iter(state.iter_mut().zip(values).map(|(column, value)| {
                    let change = sigmoid(rates[token][head].into()) * (value - decay * dot(column, &key));
                    column.iter_mut().zip(&key).for_each(|(number, key)| *number = decay * *number + key * change);
                    dot(column, &query) / (key_size as f64).sqrt()
                }));
                let rms = (dot(&read, &read) / value_size as f64 + f64::from(EPSILON)).sqrt();
                let gates = projected[token][channels + head * value_size..].iter().map(|&gate| f64::from(gate));
                let terms = read.iter().zip(&self.norm).zip(gates);
                out.extend(terms.map(|((read, &weight), gate)| read / rms * f64::from(weight) * gate * sigmoid(gate)));
            }
        }
        out
    }
}

/// The first step leaves a state. In the second, one sequence continues from it through a snapshot, another forks from
/// it, and a third starts anew in a slot that holds an old state.
#[test]
fn runs_continue_fork_and_start_as_whole_sequences_would() {
    for [key_heads, value_heads, key_size, value_size, taps] in
        [[2, 4, 6, 34, 4], [1, 1, 128, 128, 4], [3, 3, 17, 5, 1]]
    {
        let shape = DeltaNetShape { key_heads, value_heads, key_size, value_size, taps };
        let (case, widths) = (Case::new(shape), [shape.channels() + shape.value_width(), 2 * value_heads]);
        let [projected, rates] = widths.map(|width| random(4, 85 * width, 2.0));
        let of_sequence = |tokens: Vec<usize>, skipped: usize| {
            let [projected, rates] = [(&projected, widths[0]), (&rates, widths[1])]
                .map(|(all, width)| Vec::from_iter(tokens.iter().map(|token| &all[token * width..][..width])));
            case.expected(&projected, &rates).split_off(skipped * shape.value_width())
        };
        let expected = [((0..7).chain(9..81).collect(), 7), ((0..7).chain([81]).collect(), 7), ((82..85).collect(), 0)];
        let run = |rows, from, to| StateRun { rows, from, to };
        let steps = [
            (0..9, vec![run(0..7, None, 2), run(7..9, None, 4)]),
            (9..85, vec![run(0..2, Some(2), 0), run(2..72, Some(0), 1), run(72..73, Some(2), 3), run(73..76, None, 4)]),
        ];
        let weights = DeltaNetWeights {
            shape,
            convolution: rows(&case.convolution, shape.channels()),
            decay: rows(&case.decay, value_heads),
            norm: NormWeights { weight: rows(&case.norm, value_size), bias: None, epsilon: EPSILON },
        };
        check(expected.into_iter().flat_map(|(tokens, skipped)| of_sequence(tokens, skipped)), 2e-5, |cpu, out| {
            let mut states = cpu.states(StateGroup { shape, layers: 2 }, 5).unwrap();
            for (tokens, runs) in &steps {
                let [projected, rates] = [(&projected, widths[0]), (&rates, widths[1])]
                    .map(|(all, width)| rows(&all[tokens.start * width..tokens.end * width], width));
                cpu.delta_net(
                    &mut states,
                    1,
                    &weights,
                    DeltaNetInputs { projected: &projected, rates: &rates, runs },
                    out,
                );
            }
        });
    }
}
