use std::marker::PhantomData;

use bytemuck::Pod;

pub const CACHE_LINE: usize = 64;
/// How far ahead of a kernel its weights are fetched. The hardware's own prefetcher stops at each page.
pub const PREFETCH_BYTES: usize = 66 * CACHE_LINE;

/// Memory that starts on a cache line, since a vector that straddles two costs double. It never shrinks, so
/// once warm a step allocates and clears nothing.
pub struct AlignedBuffer<T> {
    bytes: Vec<u8>,
    items: PhantomData<T>,
}

impl<T> Default for AlignedBuffer<T> {
    fn default() -> Self {
        Self { bytes: Vec::new(), items: PhantomData }
    }
}

impl<T: Pod> AlignedBuffer<T> {
    /// Returns the first `length` items. They keep their old values, or are zero if the buffer had to grow.
    pub fn take(&mut self, length: usize) -> &mut [T] {
        let size = length * size_of::<T>();
        if self.bytes.len() < size + CACHE_LINE {
            self.bytes = vec![0; size + CACHE_LINE];
        }
        let start = self.start();
        bytemuck::cast_slice_mut(&mut self.bytes[start..][..size])
    }

    /// `length` must not exceed what [`Self::take`] has provided.
    #[inline(always)]
    pub fn get(&self, length: usize) -> &[T] {
        bytemuck::cast_slice(&self.bytes[self.start()..][..length * size_of::<T>()])
    }

    #[inline(always)]
    fn start(&self) -> usize {
        self.bytes.as_ptr().addr().wrapping_neg() % CACHE_LINE
    }
}
