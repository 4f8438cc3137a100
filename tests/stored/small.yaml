base: unet-fast
network: {widths: [8, 8], encoder_convs: [1, 1], decoder_convs: [1]}
crops: {size_px: 64}
schedule: {epochs: 25, batch: 8, learning_rate: 0.02, validations: 2}
