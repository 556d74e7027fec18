{
  description = "Gauntlet: validate, quantize, deploy, stress-test and rank chat models";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-26.05";

  outputs =
    { self, nixpkgs }:
    let
      eachSystem =
        outputs:
        nixpkgs.lib.genAttrs [ "x86_64-linux" "aarch64-linux" ] (
          system:
          outputs (
            import nixpkgs {
              inherit system;
              # Only the CUDA image takes anything unfree.
              config.allowUnfree = true;
            }
          )
        );
    in
    {
      packages = eachSystem (import ./infra/nix/packages.nix);
      checks = eachSystem (import ./infra/nix/checks.nix);
      nixosModules.default = import ./infra/nix/module.nix self;

      apps = eachSystem (pkgs: {
        default = {
          type = "app";
          program = "${self.packages.${pkgs.stdenv.hostPlatform.system}.gauntlet}/bin/gauntlet";
        };
      });

      devShells = eachSystem (pkgs: {
        default = pkgs.mkShell {
          packages = with pkgs; [ buf cargo clippy deadnix grpcurl ruff rustc rustfmt statix ];
        };
      });
    };
}
