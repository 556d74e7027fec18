use crate::Cpu;

/// Below this many values, waking another thread costs more than it saves.
const VALUES_PER_TASK: usize = 8192;

/// Row-major activations.
#[derive(Default)]
pub struct Rows {
    /// Never shrinks, so that a step allocates and clears nothing.
    buffer: Vec<f32>,
    count: usize,
    width: usize,
}

impl Rows {
    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn width(&self) -> usize {
        self.width
    }

    pub(crate) fn values(&self) -> &[f32] {
        &self.buffer[..self.count * self.width]
    }

    pub(crate) fn row(&self, index: usize) -> &[f32] {
        &self.values()[index * self.width..][..self.width]
    }

    /// The values stay as they are if the shape does.
    pub(crate) fn reshape(&mut self, count: usize, width: usize) -> &mut [f32] {
        (self.count, self.width) = (count, width);
        grown(&mut self.buffer, count * width, 0.0)
    }
}

/// The first `length` items of a scratch buffer, which hold whatever they held.
pub(crate) fn grown<T: Clone>(buffer: &mut Vec<T>, length: usize, blank: T) -> &mut [T] {
    if buffer.len() < length {
        buffer.resize(length, blank);
    }
    &mut buffer[..length]
}

impl Cpu {
    pub(crate) fn each_row(&self, rows: &mut Rows, work: impl Fn(usize, &mut [f32]) + Sync) {
        let (width, per_task) = (rows.width, VALUES_PER_TASK.div_ceil(rows.width));
        self.pool.each_chunk(rows.reshape(rows.count, width), per_task * width, |task, values| {
            values.chunks_mut(width).enumerate().for_each(|(index, row)| work(task * per_task + index, row));
        });
    }
}
