//! The launches that have been recorded and not yet started.

use std::sync::Arc;

use gauntlet_engine::Fault;

use crate::driver::{Context, DeviceBuffer, Gpu};
use crate::encoding::{Encoded, Ptr, encode_all};
use crate::fusion::{RowLaunch, RowOp};
use crate::launcher::{Launch, Launcher};
use crate::params::Values;
use crate::transfer::Transfers;
use crate::{FastPath, FastPaths};

/// Larger steps get no graph: they seldom repeat, and take so long that launch overhead does not matter.
const GRAPH_TOKENS: usize = 512;

pub struct Step {
    pub context: Arc<Context>,
    pub multiprocessors: usize,
    pub paths: FastPaths,
    pub transfers: Transfers,
    pub launcher: Launcher,
    /// Counts the steps. A pointer from [`Self::list`] is valid until this changes.
    pub number: u64,
    launches: Vec<Launch>,
    /// The last launch, as long as more row operations can still be fused into it.
    open_rows: Option<RowLaunch>,
    most_rows: usize,
    /// The n-th list of every step uses the n-th buffer, so that its address repeats and graphs can be replayed.
    list_buffers: Vec<DeviceBuffer>,
    lists: Vec<Vec<u8>>,
}

impl Step {
    pub fn new(gpu: &Gpu, context: Arc<Context>, launcher: Launcher, paths: FastPaths) -> Result<Self, Fault> {
        Ok(Self {
            transfers: Transfers::new(&context)?,
            context,
            multiprocessors: gpu.multiprocessors,
            paths,
            launcher,
            number: 0,
            launches: Vec::new(),
            open_rows: None,
            most_rows: 0,
            list_buffers: Vec::new(),
            lists: Vec::new(),
        })
    }

    pub fn push(&mut self, launch: Launch) {
        self.close_rows();
        self.launches.push(launch);
    }

    pub fn kernel(&mut self, name: &'static str, blocks: [usize; 3], threads: usize, params: &impl Encoded) {
        self.push(Launch::Kernel { name, blocks, threads, shared_bytes: 0, params: encode_all([params]) });
    }

    /// Records an operation on each of `rows` rows, fused into the last launch if possible.
    pub fn row_op(&mut self, rows: usize, row_op: RowOp) {
        self.most_rows = self.most_rows.max(rows);
        if !self.open_rows.as_mut().is_some_and(|open| open.join(rows, &row_op)) {
            self.close_rows();
            self.open_rows = Some(RowLaunch::new(rows, &row_op));
        }
    }

    /// Says that only the next product reads `rows`, so the launch that makes them need not keep them.
    pub fn mark_read_once(&mut self, rows: Values) {
        self.open_rows.iter_mut().for_each(|open| open.mark_read_once(rows));
    }

    /// Uploads a list for this step's kernels, padded to `length` with `filler`. An identical list is uploaded only
    /// once, so every layer may ask for it.
    pub fn list<T: Encoded>(&mut self, items: &[T], length: usize, filler: T) -> Result<Ptr<T>, Fault> {
        let bytes = encode_all(items.iter().chain(std::iter::repeat_n(&filler, length - items.len())));
        if let Some(index) = self.lists.iter().position(|list| *list == bytes) {
            return Ok(self.list_buffers[index].start());
        }
        if self.list_buffers.len() == self.lists.len() {
            self.list_buffers.push(DeviceBuffer::default());
        }
        let room = bytes.len().next_power_of_two().max(4096);
        let place = self.list_buffers[self.lists.len()].take(&self.context, room)?;
        self.transfers.send(&bytes, place)?;
        self.lists.push(bytes);
        Ok(place.cast())
    }

    /// Starts the recorded launches, and begins the next step.
    pub fn start(&mut self) -> Result<(), Fault> {
        self.close_rows();
        let launches = std::mem::take(&mut self.launches);
        let repeats = self.paths.contains(&FastPath::Graphs) && launches.len() > 1 && self.most_rows <= GRAPH_TOKENS;
        let started = if repeats { self.launcher.as_graph(launches) } else { self.launcher.one_by_one(&launches) };
        started.and(self.discard())
    }

    /// Discards the recorded launches, and begins the next step.
    pub fn discard(&mut self) -> Result<(), Fault> {
        (self.open_rows, self.most_rows, self.number) = (None, 0, self.number + 1);
        self.launches.clear();
        self.lists.clear();
        self.context.free_retired()
    }

    fn close_rows(&mut self) {
        self.launches.extend(self.open_rows.take().map(|open| open.launch(self.multiprocessors)));
    }
}
