//! The device's peak rates, which bound how fast any phase can run.

use gauntlet_checkpoint::quantization::Profile;
use gauntlet_device::Device;
use serde::Serialize;

/// A rate is `None` for a number format that the device does not multiply in. On a GPU, floats are bf16 and the rates
/// are cuBLASLt's.
#[derive(Clone, Copy, Serialize)]
pub struct Roofline {
    pub read_bytes_per_second: f64,
    pub integer_multiply_adds_per_second: Option<f64>,
    pub fp8_multiply_adds_per_second: Option<f64>,
    pub float_multiply_adds_per_second: Option<f64>,
}

impl Roofline {
    pub fn measure(device: &Device) -> anyhow::Result<Self> {
        Ok(match device {
            Device::Cpu(cpu) => {
                let peaks = cpu.measure_peaks();
                Self {
                    read_bytes_per_second: peaks.bytes_read,
                    integer_multiply_adds_per_second: Some(peaks.integer_multiply_adds),
                    fp8_multiply_adds_per_second: None,
                    float_multiply_adds_per_second: Some(peaks.float_multiply_adds),
                }
            }
            Device::Cuda(cuda) => {
                let peaks = cuda.measure_peaks()?;
                Self {
                    read_bytes_per_second: peaks.bytes_read,
                    integer_multiply_adds_per_second: None,
                    fp8_multiply_adds_per_second: peaks.fp8_multiply_adds,
                    float_multiply_adds_per_second: peaks.bf16_multiply_adds,
                }
            }
        })
    }

    /// Measures a CPU again and keeps the higher rates, since a shared one's speed changes from moment to moment.
    pub(super) fn raise(&mut self, device: &Device) {
        let Device::Cpu(cpu) = device else { return };
        let (peaks, higher) = (cpu.measure_peaks(), |old: Option<f64>, new: f64| old.map(|old| old.max(new)));
        self.read_bytes_per_second = self.read_bytes_per_second.max(peaks.bytes_read);
        self.integer_multiply_adds_per_second =
            higher(self.integer_multiply_adds_per_second, peaks.integer_multiply_adds);
        self.float_multiply_adds_per_second = higher(self.float_multiply_adds_per_second, peaks.float_multiply_adds);
    }

    /// Returns the multiply-adds per second for linear layers and for attention. A rate that was not measured counts as
    /// infinite.
    pub(super) fn rates(self, profile: Profile) -> [f64; 2] {
        let integers = self.integer_multiply_adds_per_second.filter(|_| profile != Profile::None);
        let with_weights = if profile == Profile::Fp8 { self.fp8_multiply_adds_per_second } else { integers };
        [with_weights, integers].map(|rate| rate.or(self.float_multiply_adds_per_second).unwrap_or(f64::INFINITY))
    }
}
