//! Where a tensor is stored, and with which shape and type.

use crate::{ADAPTER_WEIGHTS, CONFIG_FILE, DECISION_FILES, Dtype, Error};

pub(crate) const FLOATS: [Dtype; 3] = [Dtype::BF16, Dtype::F16, Dtype::F32];

/// Where a tensor is stored.
#[derive(Clone, Debug)]
pub(crate) struct Location {
    /// The name as the file spells it, with any wrapper's prefix.
    pub name: String,
    pub file: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Whether `shape` is columns and then rows.
    pub transposed: bool,
    pub offset: u64,
    pub bytes: usize,
}

impl Location {
    /// Checks the shape and the type.
    pub fn expect(&self, name: &str, shape: &[usize], dtypes: &[Dtype]) -> Result<(), Error> {
        let mut shape = shape.to_vec();
        if self.transposed {
            shape.reverse();
        }
        if self.shape != shape {
            let config = match self.file.as_str() {
                ADAPTER_WEIGHTS => "its base, with adapter_config.json,",
                file if DECISION_FILES.contains(&file) => "its backbone, with decision_config.json,",
                _ => CONFIG_FILE,
            };
            return Err(Error::tensor(name, format!("has shape {:?}, and {config} implies {shape:?}", self.shape)));
        }
        if !dtypes.contains(&self.dtype) {
            let dtypes: Vec<_> = dtypes.iter().map(Dtype::to_string).collect();
            return Err(Error::tensor(name, format!("has type {}, not {}", self.dtype, dtypes.join(" or "))));
        }
        Ok(())
    }
}
