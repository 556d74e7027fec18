//! Fuses row operations into one launch of `each_row`.
//!
//! An operation joins the previous launch if it comes later in the kernel and reads the rows that the launch wrote.
//! Each block keeps to one row throughout, so the result equals that of separate launches, and models need not know
//! about fusion.

use crate::encoding::encode_all;
use crate::launcher::Launch;
use crate::params::{
    ApplyRope, Combine, EachRow, Embed, Encode, Epilogue, Gate, GatherHeads, MOST_THREADS, Merge, Normalize,
    NormalizeHeads, Route, Store, Values, WARP,
};

/// With more rows than multiprocessors, blocks are made smaller, so that one runs while another waits at a barrier.
const THREADS_WHEN_BUSY: usize = 256;

pub enum RowOp {
    Embed(Embed),
    Epilogue(Epilogue),
    Merge(Merge),
    Combine(Combine),
    GatherHeads(GatherHeads),
    Normalize(Normalize),
    NormalizeHeads(NormalizeHeads),
    ApplyRope(ApplyRope),
    Gate(Gate),
    Store(Store),
    /// The rows are the experts' inputs, which are rounded next.
    Route(Route, Values),
    Encode(Encode),
}

impl RowOp {
    /// Returns the operation's order within the kernel, the rows that it reads, and the rows that the next one may
    /// read.
    fn flow(&self) -> (usize, Option<Values>, Values) {
        match self {
            Self::Embed(Embed { out, .. })
            | Self::Epilogue(Epilogue { out, .. })
            | Self::Merge(Merge { out, .. })
            | Self::Combine(Combine { out, .. }) => (0, None, *out),
            Self::GatherHeads(GatherHeads { input, out, .. }) => (1, Some(*input), *out),
            Self::Normalize(Normalize { input, out, .. }) => (2, Some(*input), *out),
            Self::NormalizeHeads(NormalizeHeads { out, .. }) => (3, Some(*out), *out),
            Self::ApplyRope(ApplyRope { out, .. }) => (4, Some(*out), *out),
            // A gate for the whole row has a product of its own, which comes after that of the rows.
            Self::Gate(Gate { for_whole_row: true, gates, out, .. }) => (5, Some(*gates), *out),
            Self::Gate(Gate { out, .. }) => (5, Some(*out), *out),
            Self::Store(Store { input, .. }) => (6, Some(*input), *input),
            Self::Route(Route { scores, .. }, inputs) => (7, Some(*scores), *inputs),
            Self::Encode(Encode { input, .. }) => (8, Some(*input), *input),
        }
    }

    /// Whether columns are independent of each other, so that several blocks can share a row.
    fn is_by_column(&self) -> bool {
        matches!(self, Self::Embed(_) | Self::Epilogue(_) | Self::Combine(_))
            || matches!(self, Self::Encode(encode) if encode.scales.is_null())
    }
}

pub struct RowLaunch {
    params: EachRow,
    rows: usize,
    order: usize,
    out: Values,
    is_by_column: bool,
    /// Whether the next product is the last to read `out`.
    is_read_once: bool,
}

impl RowLaunch {
    pub fn new(rows: usize, row_op: &RowOp) -> Self {
        let mut launch = Self {
            params: EachRow::default(),
            rows,
            order: 0,
            out: Values::default(),
            is_by_column: true,
            is_read_once: false,
        };
        launch.add(row_op);
        launch
    }

    /// Returns false if the operation cannot be fused, and needs a launch of its own.
    pub fn join(&mut self, rows: usize, row_op: &RowOp) -> bool {
        let (order, input, _) = row_op.flow();
        let can = rows == self.rows && order > self.order && input == Some(self.out);
        can.then(|| self.add(row_op)).is_some()
    }

    pub fn mark_read_once(&mut self, rows: Values) {
        self.is_read_once = rows == self.out;
    }

    pub fn launch(&self, multiprocessors: usize) -> Launch {
        let (is_busy, fours) = (self.rows > multiprocessors, self.out.stride / 4);
        let threads = fours.next_multiple_of(WARP).min(if is_busy { THREADS_WHEN_BUSY } else { MOST_THREADS });
        let shares = if self.is_by_column && !is_busy { fours.div_ceil(threads) } else { 1 };
        Launch::Kernel {
            name: "each_row",
            blocks: [self.rows, shares, 1],
            threads,
            shared_bytes: 0,
            params: encode_all([&self.params]),
        }
    }

    fn add(&mut self, row_op: &RowOp) {
        let Epilogue { out, add, .. } = self.params.epilogue;
        let may_skip_out = self.is_read_once && self.order == 0 && out == self.out && !add;
        (self.order, _, self.out) = row_op.flow();
        self.is_by_column &= row_op.is_by_column();
        match *row_op {
            RowOp::Embed(embed) => self.params.embed = embed,
            RowOp::Epilogue(epilogue) => self.params.epilogue = epilogue,
            RowOp::Merge(merge) => self.params.merge = merge,
            RowOp::Combine(combine) => self.params.combine = combine,
            RowOp::GatherHeads(gather) => self.params.gather_heads = gather,
            RowOp::Normalize(normalize) => self.params.normalize = normalize,
            RowOp::NormalizeHeads(normalize) => self.params.normalize_heads = normalize,
            RowOp::ApplyRope(rope) => self.params.rope = rope,
            RowOp::Gate(gate) => self.params.gate = gate,
            RowOp::Store(store) => self.params.store = store,
            RowOp::Route(route, _) => self.params.route = route,
            RowOp::Encode(encode) if may_skip_out && encode.scales.is_null() => {
                self.params.epilogue.only_encoded = encode
            }
            RowOp::Encode(encode) => self.params.encode = encode,
        }
    }
}
