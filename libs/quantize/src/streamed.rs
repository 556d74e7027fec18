//! Runs a model of any size on some text, one layer at a time.
//!
//! This is a back end under the engine's own graphs, so it needs no knowledge of architectures. All the text is one
//! batch, so each matrix is read once, used and dropped. The caller decides what a linear layer or a mixture of
//! experts does, and may follow `N` streams of activations side by side.

use std::convert::Infallible;
use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gauntlet_checkpoint::{AdapterWeights, Checkpoint, StateGroup};
use gauntlet_cpu::{Cache, Cpu, Matrix, Rows, States};
use gauntlet_engine::models::run_once;
use gauntlet_engine::{
    Assignments, AttentionMetadata, Backend, CacheLayout, DeltaNetInputs, DeltaNetWeights, ExpertLinears, Fault,
    KvTables, Linear, LinearWeights, LoadError, LoraUpdates, NormWeights, Output,
};
use gauntlet_text::Passage;

use crate::mixture::Mixture;
use crate::progress::Progress;
use crate::{Error, OnProgress};

/// An operation with weights, as the caller's callback receives it.
pub enum Call<'a, const N: usize> {
    Linear {
        linear: &'a Linear,
        input: &'a [Rows; N],
        mode: Output,
        out: &'a mut [Rows; N],
    },
    /// The experts' result is to be added to `out`, which is the residual stream. The streams have the same input here,
    /// since a mixture begins a block.
    Mixture {
        mixture: Mixture<'a>,
        input: &'a Rows,
        out: &'a mut [Rows; N],
    },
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

type OnCall<'a, const N: usize> = &'a mut (dyn FnMut(Call<'_, N>) -> Result<(), Error> + Send);

impl Runner<'_> {
    pub fn run<const N: usize>(
        self,
        activity: &str,
        checkpoint: &Checkpoint,
        passages: &[Passage],
        mut on_call: impl FnMut(Call<'_, N>) -> Result<(), Error> + Send,
    ) -> Result<Ending, Error> {
        let total = checkpoint.network().blocks().iter().flatten().map(Vec::len).sum();
        let progress = &Progress { report: self.progress, activity, done: AtomicUsize::new(0), total };
        let state =
            Mutex::new(StreamedState { on_call: &mut on_call, head: None, head_input: Vec::new(), failure: None });
        let streamed = Arc::new(Streamed { cpu: self.cpu, progress, head: &checkpoint.network().head().module, state });
        run_once(&streamed, checkpoint, passages)?;

        let mut state = streamed.state();
        state.failure.take().map_or(Ok(()), Err)?;
        let (head, mut input) = (state.head.take().expect("a network ends in its head"), Rows::default());
        self.cpu.upload(&state.head_input, head.stack[0].columns, &mut input);
        Ok(Ending { head, input })
    }

    /// input × weights, as new rows.
    pub fn apply(self, weights: LinearWeights, input: &Rows) -> Rows {
        self.multiply(&self.cpu.pack(weights), input)
    }

    pub fn multiply(self, matrix: &Matrix, input: &Rows) -> Rows {
        let mut out = Rows::default();
        self.cpu.linear(input, matrix, Output::Replace, &mut out);
        out
    }
}

struct Streamed<'a, const N: usize> {
    cpu: &'a Cpu,
    progress: &'a Progress<'a>,
    head: &'a str,
    state: Mutex<StreamedState<'a, N>>,
}

struct StreamedState<'a, const N: usize> {
    on_call: OnCall<'a, N>,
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
    /// A pass loads no adapter. The gate applies one itself, in its callback.
    type Adapter = Infallible;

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
                self.progress.begin(linear)?;
                return (state.on_call)(Call::Linear { linear, input: &input.0, mode, out: &mut out.0 });
            }
            state.head = Some(linear.clone());
            state.head_input.extend(input.0[0].values());
            Ok(())
        });
    }

    fn adapter(&self, _: &AdapterWeights, _: bool) -> Result<Infallible, Fault> {
        Err(Fault::Lost("a streamed pass takes no adapter".into()))
    }

    fn adapted_linear(
        &self,
        _: &Streams<N>,
        _: &Linear,
        updates: LoraUpdates<'_, Infallible>,
        _: Output,
        _: &mut Streams<N>,
    ) {
        match *updates.runs[0].1 {}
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

    fn mix_experts(&self, input: &Streams<N>, scores: &Streams<N>, experts: &ExpertLinears, out: &mut Streams<N>) {
        self.attempt(|state| {
            let assignments = Assignments::route(scores.0[0].values(), experts.up.len(), experts.routing);
            let mixture = Mixture { cpu: self.cpu, progress: self.progress, experts, assignments };
            (state.on_call)(Call::Mixture { mixture, input: &input.0[0], out: &mut out.0 })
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
