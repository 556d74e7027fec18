//! A thread pool for many short parallel loops. A decode step has hundreds, each lasting microseconds, so
//! workers stay awake between them, and sleep once the engine is idle.
//!
//! Each thread starts on its own share of a loop, so it keeps to the same rows from one loop to the next and reads
//! weights sequentially. When it is done, it steals work from the far end of the other shares.
#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const AWAKE_FOR: Duration = Duration::from_millis(2);
/// After this many spins a waiter yields, in case the thread it waits for needs its core.
const SPINS: u32 = 256;

type LoopBody<'a> = &'a (dyn Fn(usize) + Sync);

#[derive(Default)]
struct Shared {
    /// Points at the running loop's `LoopBody`.
    task: AtomicPtr<()>,
    shares: Vec<Share>,
    loops: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

/// A range of unclaimed indexes, packed into one atomic: the start in the low half, and the end in the high half.
#[derive(Default)]
#[repr(align(128))]
struct Share(AtomicU64);

impl Share {
    fn claim(&self, own: bool) -> Option<usize> {
        let ends = |both: u64| (both as u32, (both >> 32) as u32);
        let less = |both| (ends(both).0 < ends(both).1).then(|| if own { both + 1 } else { both - (1 << 32) });
        let (first, end) = ends(self.0.fetch_update(AcqRel, Acquire, less).ok()?);
        Some(if own { first } else { end - 1 } as usize)
    }
}

pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    one_loop_at_a_time: Mutex<()>,
}

impl ThreadPool {
    /// The calling thread counts as one of `threads`.
    pub fn new(threads: usize) -> io::Result<Self> {
        let shared = Shared { shares: (0..threads).map(|_| Share::default()).collect(), ..Shared::default() };
        let mut pool = Self { shared: Arc::new(shared), workers: Vec::new(), one_loop_at_a_time: Mutex::new(()) };
        for index in 1..threads {
            let shared = pool.shared.clone();
            pool.workers
                .push(thread::Builder::new().name(format!("compute-{index}")).spawn(move || shared.serve(index))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task` once with each index below `count`, and returns when all the calls have returned.
    pub fn run(&self, count: usize, task: impl Fn(usize) + Sync) {
        if count <= 1 || self.workers.is_empty() {
            return (0..count).for_each(task);
        }
        let _guard = self.one_loop_at_a_time.lock().unwrap_or_else(PoisonError::into_inner);
        let (shared, task): (_, LoopBody<'_>) = (&self.shared, &task);
        shared.task.store((&raw const task).cast_mut().cast(), Relaxed);
        shared.unfinished.store(count, Relaxed);
        let edge = |thread: usize| (thread * count).div_ceil(self.threads().min(count)).min(count) as u64;
        for (thread, share) in shared.shares.iter().enumerate().take(count) {
            share.0.store(edge(thread) | edge(thread + 1) << 32, Release);
        }
        shared.loops.fetch_add(1, Release);
        self.workers.iter().take(count - 1).for_each(|worker| worker.thread().unpark());
        shared.work(0);
        while !spin_until(|| shared.unfinished.load(Acquire) == 0) {
            thread::yield_now();
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a compute task panicked");
    }

    pub fn each_chunk<T: Send>(&self, items: &mut [T], chunk: usize, task: impl Fn(usize, &mut [T]) + Sync) {
        let (length, items) = (items.len(), Disjoint::new(items));
        self.run(length.div_ceil(chunk), |index| {
            // SAFETY: each index is run once, and chunks do not overlap.
            task(index, unsafe { items.part(index * chunk..length.min((index + 1) * chunk)) });
        });
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Relaxed);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Shared {
    fn work(&self, thread: usize) {
        let mut finished = 0;
        for owner in (thread..self.shares.len()).chain(0..thread) {
            while let Some(index) = self.shares[owner].claim(owner == thread) {
                // SAFETY: `run` cannot return, nor another loop begin, before this claim is counted as finished.
                // So the pointer is the one that was stored for this claim, and the task is alive.
                let task = unsafe { *self.task.load(Relaxed).cast::<LoopBody<'_>>() };
                if catch_unwind(AssertUnwindSafe(|| task(index))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                finished += 1;
            }
        }
        if finished > 0 {
            self.unfinished.fetch_sub(finished, Release);
        }
    }

    fn serve(&self, thread: usize) {
        while !self.closed.load(Relaxed) {
            let seen = self.loops.load(Acquire);
            self.work(thread);
            let idle_since = Instant::now();
            while !spin_until(|| self.loops.load(Relaxed) != seen) {
                if idle_since.elapsed() > AWAKE_FOR {
                    thread::park();
                    break;
                }
                thread::yield_now();
            }
        }
    }
}

fn spin_until(condition: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        std::hint::spin_loop();
        condition()
    })
}

/// A slice that several tasks write to at once, each in its own ranges.
pub struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads only get at the items through `part`, whose callers keep to different ones.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), length: items.len(), borrow: PhantomData }
    }

    /// Returns an address to prefetch, which may be past the end.
    #[inline(always)]
    pub fn address(&self, index: usize) -> *const u8 {
        self.start.wrapping_add(index).cast()
    }

    /// # Safety
    ///
    /// No other part that overlaps `range` may be alive.
    #[inline(always)]
    pub unsafe fn part(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: the range is within the borrowed slice, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    ///
    /// No [part](Self::part) that overlaps `range` may be alive.
    #[inline(always)]
    pub unsafe fn shared(&self, range: Range<usize>) -> &'a [T]
    where
        T: Sync,
    {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: the range is within the borrowed slice, and nothing writes to it.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_each_index_once_in_every_loop() {
        let (pool, mut counts) = (ThreadPool::new(4).unwrap(), [0; 37]);
        (0..2000)
            .for_each(|_| pool.each_chunk(&mut counts, 3, |_, chunk| chunk.iter_mut().for_each(|count| *count += 1)));
        assert_eq!(counts, [2000; 37]);
    }

    #[test]
    #[should_panic]
    fn a_panic_in_a_task_reaches_the_caller() {
        ThreadPool::new(2).unwrap().run(8, |index| assert_ne!(index, 3));
    }
}
