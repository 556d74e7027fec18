pkgs:
let
  inherit (pkgs) lib;
  project = import ./project.nix;

  # Built together, since the programs share most of their dependencies.
  workspace = pkgs.rustPlatform.buildRustPackage {
    pname = "gauntlet-workspace";
    inherit (project) version;
    src = project.source;
    cargoLock = { inherit (project) lockFile; };
    buildType = "production";
    cargoBuildFlags = [ "--workspace" ];
    # The tests download models.
    doCheck = false;
  };

  package =
    program:
    pkgs.runCommand "${program}-${project.version}" { meta.mainProgram = program; } ''
      install -D ${workspace}/bin/${program} $out/bin/${program}
    '';

  image =
    name: service: libraries: environment:
    let
      programs = map package (project.programsOf service);
      closure = pkgs.closureInfo { rootPaths = programs ++ libraries; };
    in
    pkgs.runCommand "gauntlet-${name}-image" { } ''
      mkdir libraries
      grep -v -- -gauntlet- ${closure}/store-paths | xargs cp -a --parents --target-directory libraries
      bash ${./oci-image} \
        --libraries libraries --certificates ${pkgs.cacert}/etc/ssl/certs/ca-bundle.crt \
        --architecture ${pkgs.go.GOARCH} ${toString (map (variable: "--env ${variable}") environment)} \
        ${toString (map lib.getExe programs)}
    '';

  cuda = map lib.getLib (with pkgs.cudaPackages_12; [ cuda_nvrtc libcublas ]);
  # Where container runtimes put the host's driver.
  driver = "/usr/local/nvidia/lib64:/usr/lib64:/usr/lib/${pkgs.stdenv.hostPlatform.system}-gnu";
  cudaImage =
    service:
    image "${service}-cuda" service cuda [
      "LD_LIBRARY_PATH=${lib.makeLibraryPath cuda}:${driver}"
      "NVIDIA_DRIVER_CAPABILITIES=compute"
      "GAUNTLET_DEVICE=cuda"
    ];

  toolsOf = project.toolsOf pkgs;
  ofService = service: [
    (lib.nameValuePair service (package "gauntlet-${service}"))
    (lib.nameValuePair "${service}-image" (image service service (toolsOf service) [ "PATH=/bin:${lib.makeBinPath (toolsOf service)}" ]))
  ];
in
builtins.listToAttrs (builtins.concatMap ofService project.services)
// {
  default = package "gauntlet";
  gauntlet = package "gauntlet";
  inference-cuda-image = cudaImage "inference";
  deployer-cuda-image = cudaImage "deployer";
}
