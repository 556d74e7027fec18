//! Runs a model of any size on some text, one layer at a time.
//!
//! This is a back end under the engine's own graphs, so it needs no knowledge of architectures. All the text is one
//! batch, so each matrix is read once, used and dropped. The caller decides what a linear layer does, and may follow
//! `N` streams of activations side by side.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gauntlet_checkpoint::{Checkpoint, StateGroup};
use gauntlet_cpu::{Cache, Cpu, Rows, States};
use gauntlet_engine::models::run_once;
use gauntlet_engine::{
    Assignments, AttentionMetadata, Backend, CacheLayout, DeltaNetInputs, DeltaNetWeights, ExpertLinears, Fault,
    KvTables, Linear, LinearWeights, LoadError, NormWeights, Output,
};
use gauntlet_text::Passage;

use crate::{Error, OnProgress};

/// The arguments of one linear layer, as the caller's callback receives them.
pub struct LinearCall<'a, const N: usize> {
    pub linear: &'a Linear,
    pub input: &'a [Rows; N],
    pub mode: Output,
    pub out: &'a mut [Rows; N],
}

/// The head and the first stream's input to it. The caller applies the head in slices, because all the logits would not
/// fit in memory.
pub struct Ending {
    pub head: Linear,
    pub input: Rows,
}

#[derive(Clone, Copy)]
pub struct Runner<'a> {
    pub cpu: &'a Cpu,
    pub progress: OnProgress<'a>,
}

type OnLinear<'a, const N: usize> = &'a mut (dyn FnMut(LinearCall<'_, N>) -> Result<(), Error> + Send);

impl Runner<'_> {
    pub fn run<const N: usize>(
        self,
        activity: &str,
        checkpoint: &Checkpoint,
        passages: &[Passage],
        mut on_linear: impl FnMut(LinearCall<'_, N>) -> Result<(), Error> + Send,
    ) -> Result<Ending, Error> {
        let (mut done, total) = (0, 2 * checkpoint.network().blocks().len());
        let mut counted = |step: LinearCall<'_, N>| {
            (self.progress)(activity, done.min(total), total)?;
            done += 1;
            on_linear(step)
        };
        let state =
            Mutex::new(StreamedState { on_linear: &mut counted, head: None, head_input: Vec::new(), failure: None });
        let streamed = Arc::new(Streamed { cpu: self.cpu, head: &checkpoint.network().head().module, state });
        run_once(&streamed, checkpoint, passages)?;

        let mut state = streamed.state();
        state.failure.take().map_or(Ok(()), Err)?;
        let (head, mut input) = (state.head.take().expect("a network ends in its head"), Rows::default());
        self.cpu.upload(&state.head_input, head.stack[0].columns, &mut input);
        Ok(Ending { head, input })
    }

    /// input × weights, as new rows.
    pub fn apply(self, weights: LinearWeights, input: &Rows) -> Rows {
        let mut out = Rows::default();
        self.cpu.linear(input, &self.cpu.pack(weights), Output::Replace, &mut out);
        out
    }
}

struct Streamed<'a, const N: usize> {
    cpu: &'a Cpu,
    head: &'a str,
    state: Mutex<StreamedState<'a, N>>,
}

struct StreamedState<'a, const N: usize> {
    on_linear: OnLinear<'a, N>,
    head: Option<Linear>,
    head_input: Vec<f32>,
    /// The first error. `Backend` operations cannot return one, so after it the remaining operations do nothing.
    failure: Option<Error>,
}

struct Streams<const N: usize>([Rows; N]);

impl<const N: usize> Default for Streams<N> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Rows::default()))
    }
}

impl<'a, const N: usize> Streamed<'a, N> {
    fn state(&self) -> MutexGuard<'_, StreamedState<'a, N>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn attempt(&self, work: impl FnOnce(&mut StreamedState<'a, N>) -> Result<(), Error>) {
        let mut state = self.state();
        if state.failure.is_none() {
            state.failure = work(&mut state).err();
        }
    }

    fn each(&self, operation: impl FnMut(usize)) {
        if self.state().failure.is_none() {
            (0..N).for_each(operation);
        }
    }

    /// Weights are the same in every stream.
    fn plain(&self, weights: &Streams<N>) -> Rows {
        let mut rows = Rows::default();
        self.cpu.upload(weights.0[0].values(), weights.0[0].width(), &mut rows);
        rows
    }

    fn plain_norm(&self, NormWeights { weight, bias, epsilon }: &NormWeights<Streams<N>>) -> NormWeights<Rows> {
        NormWeights { weight: self.plain(weight), bias: bias.as_ref().map(|bias| self.plain(bias)), epsilon: *epsilon }
    }
}

impl<const N: usize> Backend for Streamed<'_, N> {
    type Matrix = Linear;
    type Rows = Streams<N>;
    /// The cache has one layer for each stream. Every model layer reuses it, since there is no later batch.
    type Cache = Cache;
    type States = States;
    type Experts = ExpertLinears;

    fn matrix(&self, linear: Linear) -> Result<Linear, LoadError> {
        Ok(linear)
    }

    fn upload(&self, values: &[f32], width: usize, out: &mut Streams<N>) {
        self.each(|stream| self.cpu.upload(values, width, &mut out.0[stream]));
    }

    fn download<'a>(&self, _: &'a mut Streams<N>) -> Result<&'a [f32], Fault> {
        Ok(&[])
    }

    fn gather(&self, input: &Streams<N>, rows: &[u32], out: &mut Streams<N>) {
        self.each(|stream| self.cpu.gather(&input.0[stream], rows, &mut out.0[stream]));
    }

    fn gather_heads(&self, input: &Streams<N>, heads: &[u32], size: usize, out: &mut Streams<N>) {
        self.each(|stream| self.cpu.gather_heads(&input.0[stream], heads, size, &mut out.0[stream]));
    }

    fn mean_rows(&self, input: &Streams<N>, bounds: &[u32], out: &mut Streams<N>) {
        self.each(|stream| self.cpu.mean_rows(&input.0[stream], bounds, &mut out.0[stream]));
    }

    fn embed(&self, table: &Linear, ids: &[u32], scale: f32, mode: Output, out: &mut Streams<N>) {
        self.attempt(|_| {
            let (used, in_order) = (self.cpu.pack(table.rows(ids)?), Vec::from_iter(0..ids.len() as u32));
            out.0.iter_mut().for_each(|out| self.cpu.embed(&used, &in_order, scale, mode, out));
            Ok(())
        });
    }

    fn linear(&self, input: &Streams<N>, linear: &Linear, mode: Output, out: &mut Streams<N>) {
        self.attempt(|state| {
            if linear.stack[0].module != self.head {
                return (state.on_linear)(LinearCall { linear, input: &input.0, mode, out: &mut out.0 });
            }
            state.head = Some(linear.clone());
            state.head_input.extend(input.0[0].values());
            Ok(())
        });
    }

    fn normalize(&self, input: &Streams<N>, norm: &NormWeights<Streams<N>>, mode: Output, out: &mut Streams<N>) {
        self.each(|stream| self.cpu.normalize(&input.0[stream], &self.plain_norm(norm), mode, &mut out.0[stream]));
    }

    fn normalize_heads(&self, rows: &mut Streams<N>, norm: &NormWeights<Streams<N>>) {
        self.each(|stream| self.cpu.normalize_heads(&mut rows.0[stream], &self.plain_norm(norm)));
    }

    fn rope(&self, rows: &mut Streams<N>, angles: &Streams<N>, heads: Range<usize>, head_size: usize) {
        self.each(|stream| self.cpu.rope(&mut rows.0[stream], &angles.0[stream], heads.clone(), head_size));
    }

    fn gate(&self, rows: &mut Streams<N>, gates: &Streams<N>, columns: Range<usize>) {
        self.each(|stream| self.cpu.gate(&mut rows.0[stream], &gates.0[stream], columns.clone()));
    }

    fn experts(&self, linears: ExpertLinears) -> Result<ExpertLinears, LoadError> {
        Ok(linears)
    }

    /// Every stream follows the first one's routing.
    fn mix_experts(&self, input: &Streams<N>, scores: &Streams<N>, experts: &ExpertLinears, out: &mut Streams<N>) {
        self.attempt(|state| {
            let assignments = Assignments::route(scores.0[0].values(), experts.up.len(), experts.routing);
            let mut results: [Vec<f32>; N] = std::array::from_fn(|_| Vec::new());
            for (expert, own) in assignments.of_expert.iter().enumerate().filter(|(_, own)| !own.is_empty()) {
                let mut rows = Streams::<N>::default().0;
                (0..N).for_each(|at| self.cpu.gather(&input.0[at], &assignments.tokens[own.clone()], &mut rows[at]));
                for linear in [&experts.up[expert], &experts.down[expert]] {
                    let input = std::mem::replace(&mut rows, Streams::default().0);
                    (state.on_linear)(LinearCall { linear, input: &input, mode: Output::Replace, out: &mut rows })?;
                }
                results.iter_mut().zip(&rows).for_each(|(results, rows)| results.extend(rows.values()));
            }
            for (results, out) in results.iter().zip(&mut out.0) {
                let mut rows = Rows::default();
                self.cpu.upload(results, out.width(), &mut rows);
                self.cpu.add_weighted(&rows, &assignments, out);
            }
            Ok(())
        });
    }

    fn block_bytes(&self, layout: CacheLayout) -> usize {
        self.cpu.block_bytes(CacheLayout { layers: N, ..layout })
    }

    fn cache(&self, layout: CacheLayout, blocks: usize) -> io::Result<Cache> {
        self.cpu.cache(CacheLayout { layers: N, ..layout }, blocks)
    }

    fn store(&self, cache: &mut Cache, _: usize, qkv: &Streams<N>, kv: &KvTables) {
        self.each(|stream| self.cpu.store(cache, stream, &qkv.0[stream], kv));
    }

    fn attend(&self, cache: &Cache, _: usize, qkv: &Streams<N>, metadata: AttentionMetadata<'_>, out: &mut Streams<N>) {
        self.each(|stream| self.cpu.attend(cache, stream, &qkv.0[stream], metadata, &mut out.0[stream]));
    }

    fn state_bytes(&self, group: StateGroup) -> usize {
        self.cpu.state_bytes(StateGroup { layers: 1, ..group })
    }

    /// Every run starts from a zero state, so all layers and streams can reuse one.
    fn states(&self, group: StateGroup, slots: usize) -> io::Result<States> {
        self.cpu.states(StateGroup { layers: 1, ..group }, slots)
    }

    fn delta_net(
        &self,
        states: &mut States,
        _: usize,
        DeltaNetWeights { shape, convolution, decay, norm }: &DeltaNetWeights<Streams<N>>,
        DeltaNetInputs { projected, rates, runs }: DeltaNetInputs<'_, Streams<N>>,
        out: &mut Streams<N>,
    ) {
        self.each(|stream| {
            let (convolution, decay, norm) = (self.plain(convolution), self.plain(decay), self.plain_norm(norm));
            let weights = DeltaNetWeights { shape: *shape, convolution, decay, norm };
            let inputs = DeltaNetInputs { projected: &projected.0[stream], rates: &rates.0[stream], runs };
            self.cpu.delta_net(states, 0, &weights, inputs, &mut out.0[stream]);
        });
    }
}

/// Over the rows, the mean of |a - b|² / |whole|².
pub fn relative_error(a: &Rows, b: &Rows, whole: &Rows) -> f64 {
    let of_row = |row| {
        let error: f64 = a.row(row).iter().zip(b.row(row)).map(|(a, b)| f64::from(a - b).powi(2)).sum();
        error / whole.row(row).iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().max(f64::MIN_POSITIVE)
    };
    (0..a.count()).map(of_row).sum::<f64>() / a.count() as f64
}
