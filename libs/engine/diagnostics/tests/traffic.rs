//! Counts the bytes that one layer of a 24B model moves in a step, on the emulator with 132 multiprocessors.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use gauntlet_checkpoint::quantization::Profile;
use gauntlet_cuda::{Cuda, FastPath, Gpu};
use gauntlet_diagnostics::bench::Shape;
use gauntlet_engine::models::{CacheSize, load_decoder};
use gauntlet_engine::{BLOCK_TOKENS, Batch};

const TOKENS: usize = 256;
const TRAFFIC: &str = "EMULATOR_TRAFFIC";

/// Returns the step's bytes, as a multiple of those of its quantized weights and of each product's input and output.
fn multiple_of_the_least(file: &str, profile: Profile, without: Option<FastPath>) -> f64 {
    let (model, mut cuda) =
        (Shape::Mistral24bLayer.model(profile).unwrap(), Cuda::new(Gpu::all().unwrap().remove(0)).unwrap());
    cuda.use_random_weights();
    cuda.use_only(&cuda.paths().into_iter().filter(|path| Some(*path) != without).collect());
    // Every token is an output, as when 256 candidates decode. The last layer would otherwise leave the others out.
    let (blocks, mut batch) =
        (TOKENS / BLOCK_TOKENS, Batch { outputs: Vec::from_iter(0..TOKENS as u32), ..Batch::default() });
    batch.push(&[1; TOKENS], 0, &Vec::from_iter(0..blocks as u32));
    let cuda = Arc::new(cuda);
    let mut decoder =
        load_decoder(&cuda, &model.checkpoint, profile, CacheSize { blocks, ..CacheSize::default() }).unwrap();
    decoder.forward(&batch, &mut |_| {}).unwrap();

    let launches = std::fs::read_to_string(file).unwrap();
    std::fs::write(file, "").unwrap();
    let of_step =
        Vec::from_iter(launches.lines().flat_map(|line| line.split_once(' ')).filter(|it| it.0 != "fill_randomly"));
    let moved: u64 = of_step.iter().map(|(_, bytes)| bytes.parse::<u64>().unwrap()).sum();
    // The gate and the up projection have one output between them. The last product is the head.
    let floats =
        [[5120, 6144], [4096, 5120], [5120, 32_768], [32_768, 5120], [5120, 256]].as_flattened().iter().sum::<usize>();
    let (weights, activations) = (profile.size_of(&model.checkpoint), (TOKENS * floats * size_of::<f32>()) as u64);
    println!(
        "{profile} without {without:?}: {moved} bytes, for weights of {weights} and activations of {activations}: {of_step:?}"
    );
    moved as f64 / (weights + activations) as f64
}

#[test]
#[ignore = "compiles the kernels, and takes a minute"]
fn a_step_of_256_tokens_moves_little_more_than_its_weights_and_activations() {
    // The library path is read when a process starts, so the test starts itself again with the emulator on it.
    let Ok(file) = std::env::var(TRAFFIC) else {
        let build = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../tests/emulator/build");
        let libraries =
            String::from_utf8(Command::new(build).arg(env!("CARGO_TARGET_TMPDIR")).output().unwrap().stdout);
        let (file, mut again) =
            (tempfile::NamedTempFile::new().unwrap(), Command::new(std::env::current_exe().unwrap()));
        again
            .args(["--ignored", "--nocapture"])
            .env(TRAFFIC, file.path())
            .env("LD_LIBRARY_PATH", libraries.unwrap().trim());
        return assert!(again.status().unwrap().success());
    };
    for profile in [Profile::Int8, Profile::Int4] {
        let multiple = multiple_of_the_least(&file, profile, None);
        assert!((1.0..=1.5).contains(&multiple), "{profile}: {multiple}");
    }
    // Decoding the weights for cuBLASLt shows that the count can fail.
    assert!(multiple_of_the_least(&file, Profile::Int4, Some(FastPath::TensorProducts)) > 5.0);
}
