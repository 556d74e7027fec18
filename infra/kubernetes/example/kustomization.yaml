# Copy this folder, and put in your own registry, tag and bucket.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gauntlet
resources:
  - ../base
components:
  # - ../engine-track
  - ../tls
  - ../gpu

configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - GAUNTLET_ARTIFACTS=s3://my-bucket/gauntlet
      - AWS_REGION=us-east-1
      # - GAUNTLET_REGISTRY=registry.example.com/engines

images:
  - {name: gauntlet-builder, newName: registry.example.com/gauntlet-builder, newTag: 0.1.0}
  - {name: gauntlet-campaigns, newName: registry.example.com/gauntlet-campaigns, newTag: 0.1.0}
  - {name: gauntlet-deployer, newName: registry.example.com/gauntlet-deployer, newTag: 0.1.0}
  - {name: gauntlet-gateway, newName: registry.example.com/gauntlet-gateway, newTag: 0.1.0}
  - {name: gauntlet-inference, newName: registry.example.com/gauntlet-inference, newTag: 0.1.0}
  - {name: gauntlet-inference-cuda, newName: registry.example.com/gauntlet-inference-cuda, newTag: 0.1.0}
  - {name: gauntlet-intake, newName: registry.example.com/gauntlet-intake, newTag: 0.1.0}
  - {name: gauntlet-quantizer, newName: registry.example.com/gauntlet-quantizer, newTag: 0.1.0}
  - {name: gauntlet-ranking, newName: registry.example.com/gauntlet-ranking, newTag: 0.1.0}
  - {name: gauntlet-stress, newName: registry.example.com/gauntlet-stress, newTag: 0.1.0}
  - {name: vllm/vllm-openai, newName: registry.example.com/vllm-openai, newTag: v0.32.0}
