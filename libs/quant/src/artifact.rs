//! Writes an artifact, one tensor at a time. The same source gives the same bytes.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use gauntlet_checkpoint::{
    Checkpoint, FORMAT_VERSION, MANIFEST_FILE, Manifest, SUPPORT_FILES, TensorSpec, WEIGHTS_FILE, scale_name,
    scale_shape,
};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::{Error, Int8Matrix, Profile};

/// Raise this whenever the same source and profile would give other bytes.
const QUANTIZER_VERSION: u32 = 2;

/// A source and a profile: all that decides an artifact's content.
pub struct Recipe {
    source: Checkpoint,
    profile: Profile,
    manifest: Manifest,
}

impl Recipe {
    /// Reads the whole source, to hash it.
    pub fn new(source: Checkpoint, profile: Profile) -> Result<Self, Error> {
        profile.check(&source)?;
        let mut digest = blake3::Hasher::new();
        for file in source.listing().content_files() {
            let path = source.folder().join(file);
            let hash =
                File::open(&path).and_then(|content| Ok(blake3::Hasher::new().update_reader(content)?.finalize()));
            digest.update(format!("{} {file}\n", hash.map_err(gauntlet_checkpoint::Error::io(&path))?).as_bytes());
        }
        let manifest = Manifest {
            format_version: FORMAT_VERSION,
            quantizer_version: QUANTIZER_VERSION,
            quantization: profile.to_string(),
            source_digest: digest.finalize().to_string(),
        };
        Ok(Self { source, profile, manifest })
    }

    /// The artifact's address.
    pub fn key(&self) -> String {
        blake3::hash(format!("{} {} {QUANTIZER_VERSION}", self.manifest.source_digest, self.profile).as_bytes())
            .to_string()
    }

    /// The size of the weights in `folder`, if it holds this recipe's artifact.
    pub fn size_in(&self, folder: &Path) -> Option<u64> {
        let artifact = Checkpoint::open(folder).ok()?;
        (artifact.listing().manifest.as_ref() == Some(&self.manifest)).then(|| artifact.size_bytes())
    }

    /// Fills the empty `folder`. `progress` is told how many tensors are done, and of how many.
    pub fn write(&self, folder: &Path, progress: impl Fn(usize, usize)) -> Result<(), Error> {
        let specs = self.source.architecture().network.tensors();
        let mut out = BufWriter::new(File::create(folder.join(WEIGHTS_FILE))?);
        out.write_all(&self.header(&specs)?)?;
        for (index, spec) in specs.iter().enumerate() {
            if self.quantizes(spec) {
                let matrix = Int8Matrix::load(&self.source, &spec.name)?;
                out.write_all(&matrix.values.into_iter().map(|value| value as u8).collect::<Vec<_>>())?;
                matrix.scales.iter().try_for_each(|scale| out.write_all(&scale.to_le_bytes()))?;
            } else {
                let tensor = self.source.tensor(&spec.name)?;
                if !tensor.to_vec().iter().all(|value| value.is_finite()) {
                    return Err(Error::NotFinite(spec.name.clone()));
                }
                out.write_all(tensor.bytes())?;
            }
            progress(index + 1, specs.len());
        }
        out.flush()?;

        for file in SUPPORT_FILES.iter().filter(|file| self.source.folder().join(file).is_file()) {
            io::copy(&mut File::open(self.source.folder().join(file))?, &mut File::create(folder.join(file))?)?;
        }
        Ok(fs::write(folder.join(MANIFEST_FILE), serde_json::to_vec_pretty(&self.manifest).map_err(io::Error::from)?)?)
    }

    fn quantizes(&self, spec: &TensorSpec) -> bool {
        spec.quantizable && self.profile == Profile::Int8
    }

    fn header(&self, specs: &[TensorSpec]) -> Result<Vec<u8>, Error> {
        let (mut tensors, mut end) = (Vec::new(), 0);
        let mut add = |name: String, dtype: Dtype, shape: Vec<usize>| {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            tensors.push((name, TensorInfo { dtype, shape, data_offsets: (start, end) }));
        };
        for spec in specs {
            if self.quantizes(spec) {
                add(spec.name.clone(), Dtype::I8, spec.shape.clone());
                add(scale_name(&spec.name), Dtype::BF16, scale_shape(&spec.shape));
            } else {
                let tensor = self.source.tensor(&spec.name)?;
                add(spec.name.clone(), tensor.dtype(), tensor.stored_shape().to_vec());
            }
        }
        let metadata = Metadata::new(None, tensors).map_err(io::Error::other)?;
        let mut json = serde_json::to_vec(&metadata).map_err(io::Error::from)?;
        json.resize(json.len().next_multiple_of(8), b' ');
        Ok([&(json.len() as u64).to_le_bytes(), json.as_slice()].concat())
    }
}

#[cfg(test)]
mod tests {
    use gauntlet_testkit::TinyModel;
    use tempfile::TempDir;

    use super::*;

    const MATRIX: &str = "model.layers.1.mlp.down_proj.weight";

    fn recipe(folder: &Path, profile: Profile) -> Recipe {
        Recipe::new(Checkpoint::open(folder).unwrap(), profile).unwrap()
    }

    fn artifact(model: &TinyModel) -> Result<TempDir, Error> {
        let out = TempDir::new().unwrap();
        recipe(model.path(), Profile::Int8).write(out.path(), |_, _| {}).map(|()| out)
    }

    #[test]
    fn an_artifact_opens_and_holds_the_source_weights() {
        let model = TinyModel::llama(1);
        let out = artifact(&model).unwrap();
        let stored = Int8Matrix::load(&Checkpoint::open(out.path()).unwrap(), MATRIX).unwrap();
        for (index, weight) in model.tensors()[MATRIX].values.iter().enumerate() {
            assert!((stored.weight(index / 72, index % 72) - weight).abs() < 0.0012);
        }
        assert!(safetensors::SafeTensors::deserialize(&fs::read(out.path().join(WEIGHTS_FILE)).unwrap()).is_ok());
    }

    #[test]
    fn the_key_and_the_bytes_follow_content_and_profile_but_not_place() {
        let (model, copy, other) = (TinyModel::llama(1), TinyModel::llama(1), TinyModel::llama(2));
        let key = recipe(model.path(), Profile::Int8).key();
        assert_eq!(key, recipe(copy.path(), Profile::Int8).key());
        assert_ne!(key, recipe(other.path(), Profile::Int8).key());
        assert_ne!(key, recipe(model.path(), Profile::None).key());
        let bytes = |model| fs::read(artifact(model).unwrap().path().join(WEIGHTS_FILE)).unwrap();
        assert_eq!(bytes(&model), bytes(&copy));
    }

    #[test]
    fn a_missing_shard_of_a_quantized_checkpoint_is_named() {
        let out = artifact(&TinyModel::llama(1)).unwrap();
        let [_, second] = gauntlet_testkit::shard(out.path());
        assert!(Checkpoint::open(out.path()).unwrap().is_quantized());
        fs::remove_file(out.path().join(second)).unwrap();
        assert_eq!(Checkpoint::open(out.path()).unwrap_err().to_string(), format!("{second} is missing"));
    }

    #[test]
    fn nan_is_rejected_by_its_tensor_whether_quantized_or_not() {
        for name in [MATRIX, "model.norm.weight"] {
            let model = TinyModel::llama(1);
            model.change_tensor(name, |weights| weights.values[3] = f32::NAN);
            assert_eq!(artifact(&model).unwrap_err().to_string(), format!("tensor {name} holds NaN or infinity"));
        }
    }
}
