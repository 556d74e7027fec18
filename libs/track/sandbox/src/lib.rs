//! Runs untrusted code under bubblewrap. The code sees only what is mounted, has no network and none of our environment
//! variables, and is killed when this process ends.

mod freezer;
mod running;
mod usage;
mod warden;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

pub use freezer::Frozen;
pub use running::{Caps, Running};
use tokio::process::Command;
pub use usage::{Usage, folder_bytes};
pub use warden::run_if_warden;

const BWRAP: &str = "bwrap";
/// Compilers are reached through `alternatives`, and their libraries through the linker's cache.
const SYSTEM: [&str; 7] = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"];
/// Engines size their threads and kernels by these.
const TOPOLOGY: [&str; 2] = ["/sys/devices/system/cpu", "/sys/devices/system/node"];
const FOR_THE_NETWORK: [&str; 5] =
    ["/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/ssl/certs", "/etc/pki"];
const PROXIES: [&str; 3] = ["HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"];

/// Checks that bubblewrap works on this machine. The error says what to install.
pub async fn check() -> Result<(), String> {
    let tried =
        Sandbox::new(Caps::default()).isolation().args(["--ro-bind", "/", "/", BWRAP, "--version"]).output().await;
    let problem = match tried {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => format!("{BWRAP}: {error}"),
    };
    Err(format!(
        "there is no sandbox ({problem}): install bubblewrap 0.8 or later, as with `apt install bubblewrap`, and allow user namespaces"
    ))
}

enum Network {
    None,
    Host,
    /// The sandbox has a private loopback network. This port is reachable from outside, through this Unix socket.
    Port(u16, PathBuf),
}

pub struct Sandbox {
    arguments: Vec<OsString>,
    environment: BTreeMap<String, String>,
    network: Network,
    caps: Caps,
    /// The only host folder that the sandbox may write to.
    tree: Option<PathBuf>,
}

impl Sandbox {
    pub fn new(caps: Caps) -> Self {
        // PyTorch asks for the user's name, and a sandbox has no list of users to find it in.
        let environment = [("HOME", "/tmp"), ("LANG", "C.UTF-8"), ("USER", "sandbox")];
        let environment = environment.map(|(name, value)| (name.into(), value.into())).into();
        Self { arguments: Vec::new(), environment, network: Network::None, caps, tree: None }
    }

    fn with<const N: usize>(mut self, arguments: [&OsStr; N]) -> Self {
        self.arguments.extend(arguments.map(OsString::from));
        self
    }

    pub fn read(self, outside: impl AsRef<OsStr>, inside: impl AsRef<OsStr>) -> Self {
        self.with(["--ro-bind".as_ref(), outside.as_ref(), inside.as_ref()])
    }

    fn read_if_there(self, paths: &[&str]) -> Self {
        paths.iter().fold(self, |sandbox, path| sandbox.with(["--ro-bind-try", path, path].map(OsStr::new)))
    }

    /// Mounts a writable folder, which may grow by at most [`Caps::disk_mib`].
    pub fn write(self, outside: &Path, inside: &str) -> Self {
        Self { tree: Some(outside.into()), ..self }.with(["--bind".as_ref(), outside.as_ref(), inside.as_ref()])
    }

    pub fn start_in(self, folder: &str) -> Self {
        self.with(["--chdir", folder].map(OsStr::new))
    }

    pub fn variables(mut self, variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        self.environment.extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
        self
    }

    /// Mounts the host's programs and libraries, and `toolchains`, read-only and at the same paths as on the host.
    pub fn toolchains(self, toolchains: &[String]) -> Self {
        let path: String = toolchains.iter().map(|folder| format!("{folder}/bin:")).collect();
        let sandbox = self.read_if_there(&SYSTEM).variables([("PATH", path + "/usr/local/bin:/usr/bin:/bin")]);
        toolchains.iter().fold(sandbox, |sandbox, folder| sandbox.read(folder, folder))
    }

    pub fn processor_topology(self) -> Self {
        self.read_if_there(&TOPOLOGY)
    }

    pub fn gpus(self) -> io::Result<Self> {
        let devices =
            std::fs::read_dir("/dev")?.flatten().filter(|it| it.file_name().as_encoded_bytes().starts_with(b"nvidia"));
        let bind =
            |sandbox: Self, device: PathBuf| sandbox.with(["--dev-bind".as_ref(), device.as_ref(), device.as_ref()]);
        Ok(devices.map(|device| device.path()).fold(self.read("/sys", "/sys"), bind))
    }

    /// Gives the sandbox the host's network. Use this only for code that the campaign's organiser trusts.
    pub fn with_network(self) -> Self {
        let names = PROXIES.into_iter().flat_map(|name| [name.to_owned(), name.to_lowercase()]);
        let proxies = names.filter_map(|name| Some((name.clone(), std::env::var(name).ok()?)));
        Self { network: Network::Host, ..self }.read_if_there(&FOR_THE_NETWORK).variables(proxies)
    }

    pub fn serving(self, port: u16, socket: &Path) -> Self {
        Self { network: Network::Port(port, socket.into()), ..self }
    }

    fn isolation(&self) -> Command {
        let mut command = Command::new(BWRAP);
        command.args(["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]);
        command.args(["--die-with-parent", "--new-session", "--hostname", "sandbox"]);
        command.args((!matches!(self.network, Network::None)).then_some("--share-net"));
        command
    }

    /// Starts `program` in the sandbox. The calling binary's `main` must begin with [`run_if_warden`].
    pub fn start(self, program: impl IntoIterator<Item = impl AsRef<OsStr>>) -> io::Result<Running> {
        let (mut command, scratch_bytes) =
            (self.isolation(), ((u64::from(self.caps.memory_mib) << 20) / 4).to_string());
        command.args(["--clearenv", "--proc", "/proc", "--dev", "/dev"]);
        for folder in ["/tmp", "/dev/shm"] {
            command.args(["--size", &scratch_bytes, "--tmpfs", folder]);
        }
        for (name, value) in &self.environment {
            command.args(["--setenv", name, value]);
        }
        command.args(&self.arguments).args(["--remount-ro", "/dev", "--remount-ro", "/", "--"]).args(program);
        let serves =
            if let Network::Port(port, socket) = &self.network { Some((*port, socket.as_path())) } else { None };
        let mut command = warden::around(&command, serves)?;
        // Clear bubblewrap's own environment too. It is the sandbox's first process, so code inside can read that.
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        Running::start(command, self.caps, self.tree)
    }
}
