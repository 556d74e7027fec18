//! Finds the root cause in the log of a Python server that has ended.

use std::sync::LazyLock;

use regex::Regex;

const MAX_CHARACTERS: usize = 600;
/// A shell reports death by a signal as this plus the signal's number.
const SIGNAL_BASE: i32 = 128;
const NOT_EXECUTABLE_OR_FOUND: [i32; 2] = [126, 127];
pub const CANNOT_RUN: &str = "its command cannot be run";

/// The names of the process and of the logger that precede a line.
static PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(\([^)]*pid=\d+\) )?(\[rank\d+\]: ?)?((?<level>[A-Z]+) [\d-]+ [\d:]+ \[[^]]*\] ?)?")
        .expect("it is valid")
});
static EXCEPTION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^([\w.]+\.)?(?<name>\w*(Error|Exception)(: |$))").expect("it is valid"));

/// The worker that fails prints its exception first. Each process above it then prints one that only says so.
pub fn of_ending(status: i32, log: &str) -> String {
    let lines = Vec::from_iter(log.lines().filter_map(|line| {
        let prefix = PREFIX.captures(line)?;
        let is_harmless = prefix.name("level").is_some_and(|level| !["ERROR", "CRITICAL"].contains(&level.as_str()));
        (!is_harmless).then(|| line[prefix[0].len()..].trim_end())
    }));
    let exception = lines.iter().enumerate().find_map(|(index, line)| {
        let first = &line[EXCEPTION.captures(line)?.name("name")?.start()..];
        let rest = lines[index + 1..].iter().take_while(|line| line.starts_with(' '));
        Some(Vec::from_iter([first].into_iter().chain(rest.map(|line| line.trim()))).join(" "))
    });
    let last = lines.iter().rfind(|line| !line.is_empty()).map(|line| line.to_string());
    let cause = match (exception, last) {
        _ if status > SIGNAL_BASE => format!("it was killed by signal {}", status - SIGNAL_BASE),
        (None, Some(last)) if NOT_EXECUTABLE_OR_FOUND.contains(&status) => format!("{CANNOT_RUN}: {last}"),
        (Some(exception), _) => exception,
        (None, Some(last)) if status != 0 => last,
        (None, _) => format!("it ended with status {status}"),
    };
    format!("{cause:.MAX_CHARACTERS$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_exception_that_is_no_warning_is_the_cause() {
        let log = "WARNING 01-01 07:43:23 [a.py:1] ImportError: no triton\n\
            (Worker pid=3) ERROR 01-01 07:43:24 [b.py:2] Traceback (most recent call last):\n\
            (Worker pid=3) ERROR 01-01 07:43:24 [b.py:2]     raise ValueError(\n\
            (Worker pid=3) ERROR 01-01 07:43:24 [b.py:2] torch.OutOfMemoryError: no kernel, since\n\
            (Worker pid=3) ERROR 01-01 07:43:24 [b.py:2]  it is int8\n\
            (APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.\n";
        assert_eq!(of_ending(1, log), "OutOfMemoryError: no kernel, since it is int8");
        assert_eq!(of_ending(137, log), "it was killed by signal 9");
        assert_eq!(of_ending(2, "usage: vllm\nvllm: error: bad flag\n\n"), "vllm: error: bad flag");
    }
}
