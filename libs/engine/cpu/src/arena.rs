//! Memory for weights, in huge pages where the system grants them. A decode step reads every weight once, and with
//! small pages a tenth of its time goes to address translation. Most of a small model's matrices are smaller than one
//! huge page, so they share mappings.
#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::Pod;
use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::buffer::CACHE_LINE;

const SHARED_BYTES: usize = 64 << 20;
/// From this size on, an array has a mapping of its own.
const LARGE_BYTES: usize = SHARED_BYTES / 8;

#[derive(Default)]
pub struct Arena {
    /// The latest shared mapping, and how much of it is given out.
    open: Mutex<Option<(Arc<MmapRaw>, usize)>>,
}

/// A slice of a mapping. The mapping is freed when its last array is dropped.
pub struct Array<T> {
    mapping: Arc<MmapRaw>,
    start: usize,
    length: usize,
    items: PhantomData<T>,
}

impl Arena {
    pub fn zeros<T: Pod>(&self, length: usize) -> Array<T> {
        const { assert!(align_of::<T>() <= CACHE_LINE) };
        let bytes =
            Layout::array::<T>(length).expect("weights fit the address space").size().next_multiple_of(CACHE_LINE);
        if bytes >= LARGE_BYTES {
            return Array { mapping: map(bytes), start: 0, length, items: PhantomData };
        }
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        let roomy = open.take().filter(|(_, used)| used + bytes <= SHARED_BYTES);
        let (mapping, start) = roomy.unwrap_or_else(|| (map(SHARED_BYTES), 0));
        *open = Some((mapping.clone(), start + bytes));
        Array { mapping, start, length, items: PhantomData }
    }
}

impl<T: Pod> Array<T> {
    /// Collects `items` in a mapping of their own, which goes back to the system as soon as the array is dropped.
    pub fn of(items: impl ExactSizeIterator<Item = T>) -> Self {
        let length = items.len();
        let mut array = Self { mapping: map(length * size_of::<T>()), start: 0, length, items: PhantomData };
        array.iter_mut().zip(items).for_each(|(place, item)| *place = item);
        array
    }
}

fn map(bytes: usize) -> Arc<MmapRaw> {
    let mapping = MmapOptions::new().len(bytes).map_anon();
    let mapping = mapping.unwrap_or_else(|_| handle_alloc_error(Layout::array::<u8>(bytes).expect("it was a size")));
    // This is only a hint, so a failure does not matter.
    _ = mapping.advise(Advice::HugePage);
    Arc::new(mapping.into())
}

impl<T: Pod> Deref for Array<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the range is within the mapping, aligned and initialised, and no other array has any of it.
        unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().add(self.start).cast(), self.length) }
    }
}

impl<T: Pod> DerefMut for Array<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.mapping.as_mut_ptr().add(self.start).cast(), self.length) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrays_are_apart_and_outlive_their_arena() {
        let (arena, most) = (Arena::default(), LARGE_BYTES / 4);
        let lengths = [0, 1, 17, most].into_iter().chain([most - 100; 9]);
        let mut arrays: Vec<Array<u32>> = lengths.map(|length| arena.zeros(length)).collect();
        drop(arena);
        for (mark, array) in (1..).zip(&mut arrays) {
            assert!(array.iter().step_by(16).all(|&item| item == 0));
            array.fill(mark);
        }
        for (mark, array) in (1..).zip(&arrays) {
            assert!(array.iter().take(1).chain(array.last()).all(|&item| item == mark));
        }
    }
}
