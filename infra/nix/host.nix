# The services' images without nixpkgs: from this machine's Rust, C compiler and libraries, and the crates in Cargo's cache.
# `infra/scripts/build-image` gives the arguments, and lets the sandbox see those folders.
{ sysroot, crateCache }:
let
  project = import ./project.nix;
  programs = map (service: "gauntlet-${service}") project.services ++ [ "gauntlet" ];
  system = builtins.currentSystem;

  run =
    name: script:
    derivation {
      inherit name script system;
      passAsFile = [ "script" ];
      builder = "/bin/bash";
      args = [ "-euo" "pipefail" "-c" "source $scriptPath" ];
      PATH = "${sysroot}/bin:/usr/bin:/bin";
    };

  # Each archive is checked against its hash in the lock file.
  unpack =
    { name, version, checksum, ... }:
    let
      archive = builtins.path {
        path = "${crateCache}/${name}-${version}.crate";
        recursive = false;
        sha256 = checksum;
      };
    in
    ''
      tar --extract --gzip --no-same-owner --file ${archive} --directory $out
      echo '{"package": "${checksum}", "files": {}}' >$out/${name}-${version}/.cargo-checksum.json
    '';
  locked = (builtins.fromTOML (builtins.readFile project.lockFile)).package;
  crates = run "gauntlet-crates" ''
    mkdir $out
    ${toString (map unpack (builtins.filter (crate: crate ? checksum) locked))}
  '';

  # Built together, since the programs share most of their dependencies.
  workspace = run "gauntlet-workspace-${project.version}" ''
    export CARGO_HOME=$PWD/cargo CARGO_TARGET_DIR=$PWD/target
    cd ${project.source}
    cargo build --profile production --frozen --workspace \
      --config 'source.crates-io.replace-with="store"' --config 'source.store.directory="${crates}"'
    cd $CARGO_TARGET_DIR/production
    install -D --strip --target-directory $out/bin ${toString programs}
  '';

  image =
    service:
    let
      files = toString (map (program: "${workspace}/bin/${program}") (project.programsOf service));
    in
    run "gauntlet-${service}-image" ''
      mkdir libraries
      ldd ${files} | grep '^\s' | grep -o '/\S*' | sort -u | xargs cp --dereference --parents --target-directory libraries
      bash ${./oci-image} \
        --libraries libraries --certificates /etc/ssl/certs/ca-certificates.crt \
        --architecture ${{ x86_64-linux = "amd64"; aarch64-linux = "arm64"; }.${system}} \
        ${files}
    '';
in
{
  inherit workspace;
  images = builtins.listToAttrs (map (name: { inherit name; value = image name; }) project.services);
}
