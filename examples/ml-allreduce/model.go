package main

import (
	"crypto/sha256"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/blas32"
)

const (
	hiddenUnits = 128
	momentum    = 0.9
	weightDecay = 1e-4
	// negligible is the log of a probability that is taken for 0. It is too small to
	// change a weight, and smaller ones make subnormal products, which are very slow.
	negligible = -60
)

// A model is a perceptron with one hidden layer, and its optimiser's state. It
// knows nothing of ranks.
type model struct {
	// Each layer has a row of weights per input, and a last row of biases.
	layers   []blas32.General
	velocity [][]float32
	// These have a row per sample, and keep their memory from batch to batch.
	input, hidden, scores, hiddenDelta blas32.General
}

func newMatrix(rows, cols int) blas32.General {
	return blas32.General{Rows: rows, Cols: cols, Stride: cols, Data: make([]float32, rows*cols)}
}

func row(m blas32.General, i int) []float32 { return m.Data[i*m.Stride:][:m.Cols] }

// resize gives m a shape, and leaves its elements undefined.
func resize(m *blas32.General, rows, cols int) blas32.General {
	*m = blas32.General{Rows: rows, Cols: cols, Stride: cols, Data: slices.Grow(m.Data[:0], rows*cols)[:rows*cols]}
	return *m
}

// withOnes is resize with one more column, of ones, that meets the biases.
func withOnes(m *blas32.General, rows, cols int) blas32.General {
	resize(m, rows, cols+1)
	for i := range rows {
		row(*m, i)[cols] = 1
	}
	return *m
}

func newModel(inputs, classes int, seed uint64) *model {
	m := &model{layers: []blas32.General{newMatrix(inputs+1, hiddenUnits), newMatrix(hiddenUnits+1, classes)}}
	rng := rand.New(rand.NewPCG(seed, 0))
	for _, layer := range m.layers {
		for i := range (layer.Rows - 1) * layer.Cols {
			layer.Data[i] = float32(rng.NormFloat64() * math.Sqrt(2/float64(layer.Rows)))
		}
		m.velocity = append(m.velocity, make([]float32, len(layer.Data)))
	}
	return m
}

// forward returns the input, the hidden activations and the scores of the
// classes, each with a row per sample.
func (m *model) forward(d *dataset, samples []int) (input, hidden, scores blas32.General) {
	input, hidden = withOnes(&m.input, len(samples), d.width), withOnes(&m.hidden, len(samples), hiddenUnits)
	for i, sample := range samples {
		pixels := row(input, i)
		for j, pixel := range d.image(sample) {
			pixels[j] = float32(pixel) / d.white
		}
	}
	units := hidden
	units.Cols = hiddenUnits
	blas32.Gemm(blas.NoTrans, blas.NoTrans, 1, input, m.layers[0], 0, units)
	for i, h := range hidden.Data {
		hidden.Data[i] = max(h, 0)
	}
	scores = resize(&m.scores, len(samples), m.layers[1].Cols)
	blas32.Gemm(blas.NoTrans, blas.NoTrans, 1, hidden, m.layers[1], 0, scores)
	return input, hidden, scores
}

// backward returns the mean cross-entropy of the samples. It writes its gradient
// for each layer to grad(layer), last layer first, and then calls ready(layer).
func (m *model) backward(d *dataset, samples []int, grad func(layer int) []float32, ready func(layer int)) (loss float32) {
	input, hidden, delta := m.forward(d, samples)
	for i, sample := range samples {
		loss += softmaxLoss(row(delta, i), d.labels[sample])
	}
	mean := 1 / float32(len(samples))
	finish := func(layer int, input, delta blas32.General) {
		g := m.layers[layer]
		g.Data = grad(layer)
		blas32.Gemm(blas.Trans, blas.NoTrans, mean, input, delta, 0, g)
		ready(layer)
	}
	finish(1, hidden, delta)

	hiddenDelta := resize(&m.hiddenDelta, hidden.Rows, hidden.Cols)
	blas32.Gemm(blas.NoTrans, blas.Trans, 1, delta, m.layers[1], 0, hiddenDelta)
	for i, h := range hidden.Data {
		hiddenDelta.Data[i] *= float32(min(math.Float32bits(h), 1)) // 0 where h is; a branch would be a coin toss
	}
	hiddenDelta.Cols = hiddenUnits
	finish(0, input, hiddenDelta)
	return loss * mean
}

// softmaxLoss returns the cross-entropy of scores, and replaces them with its gradient.
func softmaxLoss(scores []float32, label byte) float32 {
	top, sum := slices.Max(scores), 0.0
	for _, s := range scores {
		sum += math.Exp(float64(s - top))
	}
	logSum := top + float32(math.Log(sum))
	loss := logSum - scores[label]
	for i, s := range scores {
		if s-logSum < negligible {
			scores[i] = 0
		} else {
			scores[i] = float32(math.Exp(float64(s - logSum)))
		}
	}
	scores[label]--
	return loss
}

// update takes one step of gradient descent with momentum.
func (m *model) update(grad func(layer int) []float32, rate float32) {
	for l, layer := range m.layers {
		descend(layer.Data, m.velocity[l], grad(l), rate)
	}
}

func descend(weights, velocity, grad []float32, rate float32) {
	for i, g := range grad {
		velocity[i] = momentum*velocity[i] + g + weightDecay*weights[i]
		weights[i] -= rate * velocity[i]
	}
}

// stop drops the momentum.
func (m *model) stop() {
	for _, velocity := range m.velocity {
		clear(velocity)
	}
}

func (m *model) accuracy(d *dataset) float64 {
	all := make([]int, len(d.labels))
	for i := range all {
		all[i] = i
	}
	right := 0
	for samples := range slices.Chunk(all, 256) {
		_, _, scores := m.forward(d, samples)
		for i, sample := range samples {
			if slices.Index(row(scores, i), slices.Max(row(scores, i))) == int(d.labels[sample]) {
				right++
			}
		}
	}
	return float64(right) / float64(len(all))
}

// hash returns the SHA-256 of the weights.
func (m *model) hash() []byte {
	h := sha256.New()
	for _, layer := range m.layers {
		_ = binary.Write(h, binary.LittleEndian, layer.Data) // a hash takes every write
	}
	return h.Sum(nil)
}
