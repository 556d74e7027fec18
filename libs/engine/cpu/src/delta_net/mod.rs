//! Gated DeltaNet. A task takes one chain of runs through one key head and its value heads, from the convolution to the
//! gated output, so the whole operation is one parallel loop.

mod rule;
mod task;

use std::cell::RefCell;
use std::io;

use bytemuck::cast_slice_mut;
use gauntlet_checkpoint::{DeltaNetShape, StateGroup};
use gauntlet_engine::{DeltaNetInputs, DeltaNetWeights, StateRun};
use memmap2::{Advice, MmapMut};

use self::rule::STRIP_COLUMNS;
use self::task::{HeadTask, Scratch};
use crate::pool::Disjoint;
use crate::simd::dispatch;
use crate::{Cpu, Rows};

/// Indexed by slot, layer and key head. A page takes memory only once it is written.
pub struct States {
    group: StateGroup,
    memory: MmapMut,
}

/// The layout of one key head's state. The convolution's history comes first: the query's, the key's and each value's.
/// Each value head's matrix follows.
#[derive(Clone, Copy)]
struct HeadLayout {
    shape: DeltaNetShape,
    values_per_key: usize,
    /// The sizes of a key and of a value, padded with zeros to whole strips.
    key_stride: usize,
    value_stride: usize,
}

impl HeadLayout {
    fn of(shape: DeltaNetShape) -> Self {
        let [key_stride, value_stride] =
            [shape.key_size, shape.value_size].map(|it| it.next_multiple_of(STRIP_COLUMNS));
        Self { shape, values_per_key: shape.value_heads / shape.key_heads, key_stride, value_stride }
    }

    fn history_floats(&self) -> usize {
        (self.shape.taps - 1) * (2 * self.key_stride + self.values_per_key * self.value_stride)
    }

    fn matrix_floats(&self) -> usize {
        self.shape.key_size * self.value_stride
    }

    fn floats(&self) -> usize {
        self.history_floats() + self.values_per_key * self.matrix_floats()
    }
}

impl States {
    pub(crate) fn slot_bytes(StateGroup { shape, layers }: StateGroup) -> usize {
        layers * shape.key_heads * HeadLayout::of(shape).floats() * size_of::<f32>()
    }

    pub(crate) fn new(group: StateGroup, slots: usize) -> io::Result<Self> {
        let memory = MmapMut::map_anon(Self::slot_bytes(group) * slots)?;
        // This is only a hint, so a failure does not matter.
        _ = memory.advise(Advice::HugePage);
        Ok(Self { group, memory })
    }

    pub(crate) fn apply(
        &mut self,
        cpu: &Cpu,
        layer: usize,
        weights: &DeltaNetWeights<Rows>,
        inputs: DeltaNetInputs<'_, Rows>,
        out: &mut Rows,
    ) {
        thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
        let (StateGroup { shape, layers }, chains) = (self.group, Vec::from_iter(StateRun::chains(inputs.runs)));
        let (layout, memory) = (HeadLayout::of(shape), Disjoint::new(cast_slice_mut::<_, f32>(&mut self.memory)));
        assert_are_independent(&chains);
        let out = Disjoint::new(out.reshape(inputs.projected.count(), shape.value_width()));
        // Heads vary slowest, so that each thread's share has some of a long prompt and some of the short runs.
        cpu.pool.run(shape.key_heads * chains.len(), |index| {
            let (head, chain) = (index / chains.len(), chains[index % chains.len()]);
            let place = |slot: u32| {
                let start = ((slot as usize * layers + layer) * shape.key_heads + head) * layout.floats();
                start..start + layout.floats()
            };
            let task = HeadTask { layout, head, weights, inputs: &inputs, out: &out };
            for run in chain {
                // SAFETY: no other chain uses a slot that this one writes, and no other task has this chain and head.
                #[allow(unsafe_code)]
                let state = unsafe { memory.part(place(run.to)) };
                match run.from {
                    None => state.fill(0.0),
                    // SAFETY: it is not the slot that is borrowed above, and no other chain writes it.
                    #[allow(unsafe_code)]
                    Some(from) if from != run.to => state.copy_from_slice(unsafe { memory.shared(place(from)) }),
                    Some(_) => {}
                }
                SCRATCH.with_borrow_mut(|scratch| {
                    dispatch!(cpu.kernels, |simd| task.run(simd, run.rows.clone(), state, scratch));
                });
            }
        });
    }
}

/// The tasks' memory safety depends on this.
fn assert_are_independent(chains: &[&[StateRun]]) {
    let runs = || chains.iter().enumerate().flat_map(|(chain, runs)| runs.iter().map(move |run| (chain, run)));
    let writers = std::collections::BTreeMap::from_iter(runs().map(|(chain, run)| (run.to, chain)));
    let mut next_row = 0;
    for (chain, run) in runs() {
        let is_own = |slot| writers.get(&slot).is_none_or(|&writer| writer == chain);
        assert!(is_own(run.to) && run.from.is_none_or(is_own) && run.rows.start == next_row, "runs overlap");
        next_row = run.rows.end;
    }
}
