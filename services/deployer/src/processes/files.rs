//! The logs and settings of replicas, in the data folder.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::SystemTime;

/// How many logs of removed deployments are kept, since they may say why a submission failed.
const ENDED_LOGS: usize = 16;

/// Names a replica's file. Ids cannot contain `~`, so the name never collides with another deployment's.
pub fn name(deployment: &str, slot: usize, extension: &str) -> String {
    match slot {
        0 => format!("{deployment}.{extension}"),
        slot => format!("{deployment}~{slot}.{extension}"),
    }
}

/// Gives a pool's first log a second name, so that a member's log is found by its own id.
pub fn link_log(folder: &Path, pool: &str, member: &str) -> io::Result<()> {
    let [shared, own] = [pool, member].map(|id| folder.join(name(id, 0, "log")));
    fs::File::options().create(true).append(true).open(&shared)?;
    match fs::hard_link(shared, own) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        linked => linked,
    }
}

/// Deletes a removed deployment's settings, and moves its logs among the few that are kept.
pub fn clear(folder: &Path, deployment: &str) -> io::Result<()> {
    let ended = folder.join("ended");
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        match name.rsplit_once('.').filter(|(stem, _)| stem.split('~').next() == Some(deployment)) {
            Some((_, "log")) => {
                fs::create_dir_all(&ended)?;
                fs::File::open(folder.join(&name))?.set_modified(SystemTime::now())?;
                fs::rename(folder.join(&name), ended.join(&name))?;
            }
            Some(_) => fs::remove_file(folder.join(&name))?,
            None => {}
        }
    }
    let logs = fs::read_dir(&ended).into_iter().flatten().flatten();
    let mut logs = Vec::from_iter(logs.filter_map(|log| Some((log.metadata().ok()?.modified().ok()?, log.path()))));
    logs.sort();
    logs.iter().rev().skip(ENDED_LOGS).try_for_each(|(_, log)| match fs::remove_file(log) {
        // Another deployment that is being removed at the same time may have deleted it first.
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_logs_outlive_their_deployments() {
        let folder = tempfile::tempdir().unwrap();
        let names = |folder: &Path| {
            let names = fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
            std::collections::BTreeSet::from_iter(names)
        };
        fs::write(folder.path().join(name("a.1_v10", 0, "log")), "").unwrap();
        for id in (0..10).map(|version| format!("a.1_v{version}")) {
            for (slot, extension) in [(0, "log"), (0, "json"), (1, "log"), (1, "json")] {
                fs::write(folder.path().join(name(&id, slot, extension)), "").unwrap();
            }
            clear(folder.path(), &id).unwrap();
        }
        assert!(names(folder.path()).iter().eq(["a.1_v10.log", "ended"]));
        let ended = names(&folder.path().join("ended"));
        assert_eq!((ended.len(), ended.first().unwrap().as_str()), (ENDED_LOGS, "a.1_v2.log"));
    }
}
