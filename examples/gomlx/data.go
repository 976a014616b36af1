package main

import (
	"math"
	"math/rand/v2"
)

// The data are synthetic: noisy points on the arms of a spiral, labelled by arm.
const (
	arms         = 3
	trainSamples = 6000
	testSamples  = 1000 // numbered after the training samples
)

func spiral(samples []int) (points [][]float32, labels [][]int32) {
	for _, sample := range samples {
		rng := rand.New(rand.NewPCG(seed, uint64(sample)))
		arm, radius := sample%arms, 0.2+1.8*rng.Float64()
		sin, cos := math.Sincos(2*math.Pi*float64(arm)/arms + 2.5*radius + 0.25*rng.NormFloat64())
		points = append(points, []float32{float32(radius * cos), float32(radius * sin)})
		labels = append(labels, []int32{int32(arm)})
	}
	return points, labels
}
