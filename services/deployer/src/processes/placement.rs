//! Which GPU a replica runs on, and how much of it the replica may take.
//!
//! The GPUs are taken to be the platform's alone. A replica checks what is really free before it loads.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, ensure};

use crate::gpu::{CONTEXT_BYTES, EXTERNAL_WORKING_MIB, Gpu, ReplicaMemory};

/// A KV cache is made for this many full-length chats, if its share of the memory that is left allows.
const CHATS_WANTED: usize = 64;
/// The least and the most KV cache of an external engine, whose bytes for each token are not known here.
const EXTERNAL_CACHE_MIB: [usize; 2] = [1 << 10, 32 << 10];
const MIB: usize = 1 << 20;

/// The memory that one replica needs on each of its GPUs, in MiB.
#[derive(Clone, Copy)]
pub struct Need {
    gpus: usize,
    fixed: usize,
    least_cache: usize,
    wanted_cache: usize,
}

impl Need {
    pub fn of(memory: &ReplicaMemory) -> Self {
        let cache = |chats: usize| (memory.classifier_cache_bytes + chats * memory.chat_cache_bytes).div_ceil(MIB);
        Self {
            gpus: 1,
            fixed: (CONTEXT_BYTES + memory.model_bytes).div_ceil(MIB),
            least_cache: cache(1),
            wanted_cache: cache(CHATS_WANTED),
        }
    }

    /// The need of an external engine whose weights are split over `gpus`, beside a reward model that needs `own` MiB.
    pub fn of_external(weight_bytes: u64, gpus: u32, own: usize) -> Self {
        let fixed = own + (weight_bytes / u64::from(gpus)) as usize / MIB + EXTERNAL_WORKING_MIB as usize;
        Self { gpus: gpus as usize, fixed, least_cache: EXTERNAL_CACHE_MIB[0], wanted_cache: EXTERNAL_CACHE_MIB[1] }
    }

    pub fn least(self) -> usize {
        self.fixed + self.least_cache
    }
}

/// Each GPU, with the MiB that no replica has reserved.
#[derive(Clone)]
pub struct Gpus(Arc<Mutex<Vec<(Gpu, usize)>>>);

/// A replica's share of each of its GPUs, which is freed when this is dropped.
pub struct Reservation {
    pub indexes: Vec<usize>,
    pub cache_mib: usize,
    pub mib: usize,
    /// Whether another replica like it would fit now.
    pub has_room_for_copy: bool,
    gpus: Gpus,
}

impl Gpus {
    pub fn new(gpus: Vec<Gpu>) -> Self {
        Self(Arc::new(Mutex::new(gpus.into_iter().map(|gpu| (gpu.clone(), gpu.memory_bytes / MIB)).collect())))
    }

    pub fn count(&self) -> usize {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).len()
    }

    /// Reserves memory on the GPUs with the most room, so that replicas share one only when they must. A scorer takes the
    /// fullest GPU that it fits on, so that judges and scorers gather there and leave whole GPUs to chat models.
    pub fn place(&self, need: Need, is_scorer: bool) -> anyhow::Result<Reservation> {
        let (mut gpus, least) = (self.0.lock().unwrap_or_else(PoisonError::into_inner), need.least());
        gpus.sort_by_key(|(gpu, room)| (Reverse(*room), gpu.index));
        let fitting = |gpus: &[(Gpu, usize)]| gpus.iter().filter(|(_, room)| least <= *room).count();
        let (gpu, most) = gpus.get(need.gpus - 1).context("there are too few GPUs")?;
        ensure!(
            least <= *most,
            "{} room: it needs {least} MiB{}, and only {most} of the {} MiB on cuda:{} ({}) are unreserved",
            if need.gpus == 1 { "no GPU has" } else { "too few GPUs have" },
            if need.gpus == 1 { String::new() } else { format!(" on each of {}", need.gpus) },
            gpu.memory_bytes / MIB,
            gpu.index,
            gpu.name,
        );
        let first = if is_scorer { fitting(&gpus) - need.gpus } else { 0 };
        let chosen = &mut gpus[first..first + need.gpus];
        let room = chosen[need.gpus - 1].1;
        // If two copies fit, room is left for the latency profile's replica to get the same cache. One more share of the
        // free memory is left for other submissions.
        let copies = if 2 * least <= room { 2 } else { 1 };
        let cache_mib = ((room - copies * need.fixed) / (copies + 1)).clamp(need.least_cache, need.wanted_cache);
        let (mib, indexes) = (need.fixed + cache_mib, chosen.iter().map(|(gpu, _)| gpu.index).collect());
        chosen.iter_mut().for_each(|(_, room)| *room -= mib);
        Ok(Reservation { indexes, cache_mib, mib, has_room_for_copy: fitting(&gpus) >= need.gpus, gpus: self.clone() })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut gpus = self.gpus.0.lock().unwrap_or_else(PoisonError::into_inner);
        gpus.iter_mut().filter(|(gpu, _)| self.indexes.contains(&gpu.index)).for_each(|(_, room)| *room += self.mib);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpus(mibs: &[usize]) -> Gpus {
        let gpu = |(index, mib): (usize, &usize)| Gpu { index, name: "A".into(), memory_bytes: mib * MIB };
        Gpus::new(mibs.iter().enumerate().map(gpu).collect())
    }

    fn need(gpus: usize, fixed: usize) -> Need {
        Need { gpus, fixed, least_cache: 1, wanted_cache: 16 }
    }

    #[test]
    fn replicas_spread_out_then_share_and_one_that_ends_makes_room() {
        let gpus = gpus(&[48, 80]);
        let mut places = Vec::from_iter((0..3).map(|_| gpus.place(need(1, 30), false).unwrap()));
        let found = Vec::from_iter(places.iter().map(|it| (it.indexes[0], it.cache_mib, it.has_room_for_copy)));
        assert_eq!(found, [(1, 6, true), (0, 9, true), (1, 7, false)]);

        let refusal = gpus.place(need(1, 30), false).err().unwrap().to_string();
        assert!(refusal.contains("needs 31 MiB") && refusal.contains("9 of the 48 MiB on cuda:0"), "{refusal}");
        places.remove(1);
        assert_eq!(gpus.place(need(1, 30), false).unwrap().indexes, [0]);
    }

    #[test]
    fn scorers_share_a_gpu_and_leave_the_others_whole() {
        let gpus = gpus(&[80; 3]);
        let scorers = [(); 2].map(|()| gpus.place(need(1, 2), true).unwrap());
        assert_eq!(scorers[0].indexes, scorers[1].indexes);
        let large = gpus.place(need(2, 70), false).unwrap();
        assert_eq!((large.indexes.len(), large.has_room_for_copy), (2, false));
        assert!(gpus.place(need(2, 20), false).is_err());
        drop(large);
        assert!(gpus.place(need(2, 79), false).is_ok());
    }
}
