"""GradPCA: PCA of class-mean gradients."""
