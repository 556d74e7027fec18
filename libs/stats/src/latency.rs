pub fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

pub fn percentile(values: &[f64], percent: u32) -> Option<f64> {
    quantile(values, f64::from(percent.min(100)) / 100.0)
}

/// Linear interpolation at rank q(n-1).
pub(crate) fn quantile(values: &[f64], q: f64) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = q * sorted.len().checked_sub(1)? as f64;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    Some(below + (above - below) * rank.fract())
}

/// Requests a second when mean latency equals `budget`, by Little's law. `levels` holds concurrency and mean
/// latency, by rising concurrency. Absent unless two neighbouring levels lie either side of the budget.
pub fn throughput_at_budget(levels: &[(u32, f64)], budget: f64) -> Option<f64> {
    let over = levels.iter().position(|&(_, latency)| latency > budget)?;
    let ((low, low_latency), (high, high_latency)) = (levels[over.checked_sub(1)?], levels[over]);
    let share = (budget - low_latency) / (high_latency - low_latency);
    Some((f64::from(low) + share * (f64::from(high) - f64::from(low))) / budget)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn throughput_is_absent_when_no_levels_straddle_the_budget() {
        assert_eq!(throughput_at_budget(&[(1, 4.0), (2, 7.0)], 3.7), None);
        assert_eq!(throughput_at_budget(&[(1, 1.0), (2, 2.0)], 3.7), None);
        assert_eq!(throughput_at_budget(&[(1, 4.0), (2, 7.0)], 4.0), Some(0.25));
    }

    #[test]
    fn no_sample_has_no_percentile_and_one_sample_is_every_percentile() {
        assert_eq!(percentile(&[], 50), None);
        assert_eq!(percentile(&[2.0], 99), Some(2.0));
    }
}
