package main

// A tensor is one of a model's parameters.
type tensor struct {
	size int
	work float64 // multiplications that use it, for one image
}

// resnet50 lists the 161 parameters of ResNet-50 (He et al., 2015) in the order
// of the forward pass, for images of 224×224 pixels.
func resnet50() []tensor {
	var tensors []tensor
	// Each convolution is followed by the scale and shift of a batch normalisation.
	convolve := func(in, out, kernel, side int) {
		for _, size := range []int{in * out * kernel * kernel, out, out} {
			tensors = append(tensors, tensor{size, float64(size * side * side)})
		}
	}
	convolve(3, 64, 7, 112)
	in, side := 64, 56
	for stage, blocks := range []int{3, 4, 6, 3} {
		width := 64 << stage
		for block := range blocks {
			convolve(in, width, 1, side)
			if block == 0 && stage > 0 {
				side /= 2
			}
			convolve(width, width, 3, side)
			convolve(width, 4*width, 1, side)
			if block == 0 {
				convolve(in, 4*width, 1, side)
			}
			in = 4 * width
		}
	}
	return append(tensors, tensor{in * 1000, float64(in * 1000)}, tensor{1000, 1000})
}

func elements(tensors []tensor) (n int) {
	for _, t := range tensors {
		n += t.size
	}
	return n
}
