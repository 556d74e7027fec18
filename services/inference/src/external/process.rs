//! Another engine's server, as a child of the replica or in its pod's second container.
//!
//! One shell script runs it in both places. The script and the replica share only a folder, which has the server's
//! socket, its log, its exit status and a FIFO. The replica holds the FIFO open, and the kernel closes it however the
//! replica dies. The script then ends every process that it started.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::Context;
use rustix::fs::{CWD, Mode, mkfifoat};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::time::sleep;

use super::cause;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The second container waits for a script of this name, and runs it.
const SCRIPT_FILE: &str = "start";
/// The server has no use for the platform's secrets, and a key of its own would lock the replica out.
const WITHHELD_VARIABLES: [&str; 4] = ["GAUNTLET_", "AWS_", "HF_TOKEN", "VLLM_API_KEY"];
/// A server's last words lie within this many bytes of the end of its log.
const LOG_TAIL_BYTES: u64 = 1 << 20;

/// The FIFO is first opened for writing too, so that opening it cannot block if the replica has already gone.
const SCRIPT: &str = r#"
rm -f "$0"
exec 3<>"$folder/lifeline" 4<"$folder/lifeline" 3>&-
{
    trap : TERM
    run </dev/null 4<&-
    echo $? >"$folder/status"
} 2>&1 | (trap '' TERM; tee "$folder/log" >&2) &
server=$!
read -r _ <&4
trap '' TERM
kill -TERM 0
(sleep 5; rm -rf "$folder"; kill -KILL 0) >/dev/null 2>&1 &
wait $server
rm -rf "$folder"
kill -KILL 0
"#;

/// The folder that a server is about to be started in.
pub struct Workspace {
    folder: TempDir,
    /// The volume that the pod's second container watches, if the server runs there.
    shared: Option<PathBuf>,
}

pub struct Launch {
    pub environment: Vec<(&'static str, String)>,
    pub command: Vec<String>,
}

pub struct ServerProcess {
    workspace: Workspace,
    lifeline: File,
    child: Option<Child>,
}

impl Workspace {
    pub fn new(shared: Option<PathBuf>) -> anyhow::Result<Self> {
        let parent = std::path::absolute(shared.clone().unwrap_or_else(std::env::temp_dir))?;
        let folder =
            TempDir::with_prefix_in("gauntlet-engine-", &parent).with_context(|| parent.display().to_string())?;
        // Whoever reaches the socket can use the server.
        fs::set_permissions(folder.path(), std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        Ok(Self { folder, shared })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn socket(&self) -> PathBuf {
        self.path().join("socket")
    }

    pub fn start(self, Launch { environment, command }: Launch) -> anyhow::Result<ServerProcess> {
        let fifo = self.path().join("lifeline");
        mkfifoat(CWD, &fifo, Mode::RUSR | Mode::WUSR)?;
        let lifeline = File::options().read(true).write(true).open(fifo)?;

        let assignments = environment.iter().map(|(name, value)| format!("{name}={value}"));
        let words = Vec::from_iter(["env".into()].into_iter().chain(assignments).chain(command));
        let [folder, command] = [vec![self.path().display().to_string()], words]
            .map(|words| shlex::try_join(words.iter().map(String::as_str)));
        let script = self.path().join(SCRIPT_FILE);
        fs::write(&script, format!("folder={}\nrun() {{ {}; }}{SCRIPT}", folder?, command?))?;

        let child = match &self.shared {
            Some(shared) => fs::rename(script, shared.join(SCRIPT_FILE)).map(|()| None)?,
            None => {
                let mut shell = Command::new("sh");
                for (name, _) in std::env::vars_os() {
                    if WITHHELD_VARIABLES.iter().any(|start| name.to_string_lossy().starts_with(start)) {
                        shell.env_remove(name);
                    }
                }
                let shell = shell.arg(script).stdin(Stdio::null()).stdout(Stdio::null()).process_group(0);
                Some(shell.spawn().context("cannot run sh")?)
            }
        };
        Ok(ServerProcess { workspace: self, lifeline, child })
    }
}

impl ServerProcess {
    /// Waits for the server to end, and returns why it did. `since` is where in the log to start looking.
    pub async fn ended(&self, since: u64) -> String {
        loop {
            let status = fs::read_to_string(self.workspace.path().join("status"));
            if let Some(status) = status.ok().and_then(|text| text.trim().parse().ok()) {
                // The last lines may still be on their way to the log.
                sleep(POLL_INTERVAL).await;
                return cause::of_ending(status, &self.log(since).unwrap_or_default());
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    pub fn log_bytes(&self) -> u64 {
        fs::metadata(self.workspace.path().join("log")).map_or(0, |log| log.len())
    }

    fn log(&self, since: u64) -> std::io::Result<String> {
        let (mut log, mut bytes) = (File::open(self.workspace.path().join("log"))?, Vec::new());
        log.seek(SeekFrom::Start(since.max(self.log_bytes().saturating_sub(LOG_TAIL_BYTES))))?;
        log.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Returns once a child has ended, so that its memory is free when the replica exits.
    pub async fn stop(self) {
        drop(self.lifeline);
        if let Some(mut child) = self.child {
            _ = child.wait().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(script: &str, argument: &str) -> ServerProcess {
        let command = ["sh", "-c", script, argument].map(String::from).into();
        Workspace::new(None).unwrap().start(Launch { environment: vec![("WORD", "a b".into())], command }).unwrap()
    }

    #[tokio::test]
    async fn arguments_stay_text() {
        let server = start(r#"echo "ValueError: $WORD $0"; exit 1"#, "$(id) `id` '; id");
        assert_eq!(server.ended(0).await, "ValueError: a b $(id) `id` '; id");
        server.stop().await;
    }

    #[tokio::test]
    async fn nothing_that_the_server_started_outlives_the_lifeline() {
        let server = start(r#"sleep 600 & echo "ValueError: $!"; exit 1"#, "");
        let orphan: i32 = server.ended(0).await.strip_prefix("ValueError: ").unwrap().parse().unwrap();
        let is_running =
            || procfs::process::Process::new(orphan).and_then(|it| it.stat()).is_ok_and(|it| it.state != 'Z');
        assert!(is_running());
        let folder = server.workspace.path().to_owned();
        server.stop().await;
        assert!(!is_running() && !folder.exists());
    }
}
