use gauntlet_inference::bench::Report;

use super::table;

pub fn text(report: &Report) -> String {
    let Report { hardware, load_seconds, .. } = report;
    let rows = report.phases.iter().map(|phase| {
        [
            phase.name.to_owned(),
            phase.workload.clone(),
            format!("{:.3} s", phase.seconds),
            format!("{:.0}", phase.tokens as f64 / phase.seconds),
            format!("{:.3} s", phase.limit_seconds),
            format!("{:.0}%", 100.0 * phase.limit_seconds / phase.seconds),
            phase.limited_by.to_owned(),
        ]
    });
    format!(
        "{}, {} kernels on {} threads\n\
         Each second it can read {:.1} GB, and do {:.0} G integer or {:.0} G float multiply-adds.\n\
         Loading took {load_seconds:.2} s.\n\n{}",
        hardware.device,
        hardware.kernels,
        hardware.threads,
        report.read_bytes_per_second / 1e9,
        report.integer_multiply_adds_per_second / 1e9,
        report.float_multiply_adds_per_second / 1e9,
        table(["Phase", "Workload", ">Time", ">Tokens/s", ">Limit", ">Reached", "Limited by"], rows),
    )
}
