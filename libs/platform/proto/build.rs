use std::{env, error::Error, fs, path::PathBuf};

const PROTOS: &str = "../../../protos";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={PROTOS}");
    let mut files = fs::read_dir(format!("{PROTOS}/gauntlet/v1"))?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.sort();

    // Source info carries the comments, which reflection serves as the API's manual.
    let mut compiler = protox::Compiler::new([PROTOS])?;
    compiler.include_imports(true).include_source_info(true).open_files(files)?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.binpb"), compiler.encode_file_descriptor_set())?;
    let descriptors = compiler.file_descriptor_set();
    // Every command decodes the descriptors when it starts, and the comments would be most of that work.
    fs::write(out.join("bare.binpb"), compiler.include_source_info(false).encode_file_descriptor_set())?;

    let mut config = prost_build::Config::new();
    config.enable_type_names().btree_map(["."]);
    tonic_prost_build::configure()
        .build_transport(false)
        .enum_attribute(".", "#[allow(clippy::large_enum_variant)]")
        .compile_fds_with_config(descriptors, config)?;
    Ok(())
}
