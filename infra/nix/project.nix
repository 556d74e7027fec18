# What every way of building shares. It needs no nixpkgs.
let
  root = ../..;
  # So that a change to anything else rebuilds nothing.
  only =
    names:
    builtins.path {
      name = "gauntlet-source";
      path = root;
      filter = path: _: dirOf path != toString root || builtins.elem (baseNameOf path) names;
    };
  code = [ "Cargo.lock" "Cargo.toml" "cli" "libs" "protos" "services" "tests" ];
in
{
  inherit ((builtins.fromTOML (builtins.readFile (root + "/Cargo.toml"))).workspace.package) version;
  lockFile = root + "/Cargo.lock";

  source = only code;
  lintedSource = only (code ++ [ "buf.yaml" "flake.nix" "infra" "rustfmt.toml" ]);

  services = builtins.attrNames (builtins.readDir (root + "/services"));

  # The deployer's replicas are its own child processes.
  programsOf = service: [ "gauntlet-${service}" ] ++ (if service == "deployer" then [ "gauntlet-inference" ] else [ ]);

  # What the engine track runs.
  toolsOf =
    pkgs: service:
    with pkgs;
    {
      builder = [ bubblewrap coreutils gitMinimal skopeo ];
      campaigns = [ gitMinimal ];
      stress = [ bubblewrap skopeo ];
    }
    .${service} or [ ];
}
