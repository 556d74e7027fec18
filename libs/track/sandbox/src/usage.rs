//! Measures a sandbox's use of resources: its processes from `/proc`, and its folder on disk.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use procfs::process::{Stat, all_processes};

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub threads: u64,
    pub memory_bytes: u64,
    /// Processor time in clock ticks, including that of children that have ended.
    pub ticks: u64,
}

impl Usage {
    /// What the processes under `root` use.
    pub fn of_family(root: u32) -> Self {
        Self::of(&descendants(root))
    }

    pub fn of(processes: &[Stat]) -> Self {
        processes.iter().fold(Self::default(), |sum, stat| Self {
            threads: sum.threads + stat.num_threads as u64,
            memory_bytes: sum.memory_bytes + stat.rss * procfs::page_size(),
            ticks: sum.ticks + stat.utime + stat.stime + (stat.cutime + stat.cstime) as u64,
        })
    }
}

/// A sandbox's own processes. This leaves out the warden, whose threads are ours, and which must stay awake to end the
/// sandbox if we die. It is in the root's process group, which a process in the sandbox's own session cannot join.
pub fn inmates(root: u32) -> Vec<Stat> {
    descendants(root).into_iter().filter(|stat| stat.pgrp != root as i32).collect()
}

/// No process of a sandbox can escape this list, since the sandbox's first process adopts orphans.
fn descendants(root: u32) -> Vec<Stat> {
    let mut children = HashMap::<i32, Vec<Stat>>::new();
    // A process may end between being listed and being read.
    for stat in all_processes().into_iter().flatten().flatten().filter_map(|process| process.stat().ok()) {
        children.entry(stat.ppid).or_default().push(stat);
    }
    let (mut found, mut unvisited) = (Vec::new(), vec![root as i32]);
    while let Some(parent) = unvisited.pop() {
        for stat in children.remove(&parent).unwrap_or_default() {
            unvisited.push(stat.pid);
            found.push(stat);
        }
    }
    found
}

/// The disk space under `folder`, without following links. A file counts as at least one block, so that a great
/// many empty files are not free.
pub fn folder_bytes(folder: &Path) -> u64 {
    let (mut bytes, mut unvisited) = (0, vec![folder.to_owned()]);
    while let Some(folder) = unvisited.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            bytes += (metadata.blocks() * 512).max(4096) / if metadata.is_dir() { 1 } else { metadata.nlink().max(1) };
            unvisited.extend(metadata.is_dir().then(|| entry.path()));
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_process_cannot_hide_behind_its_name() {
        let rename = r"printf ') \377 (\n' > /proc/$$/comm; echo; read line";
        let mut shell = Command::new("sh");
        let mut child = shell.args(["-c", rename]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let mut found = descendants(std::process::id());
        found.retain(|stat| stat.pid == child.id() as i32);
        let usage = Usage::of(&found);
        child.wait().unwrap();
        assert_eq!(usage.threads, 1);
        assert!(usage.memory_bytes > 0);
    }
}
