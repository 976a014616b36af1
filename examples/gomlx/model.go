package main

import (
	"slices"

	"github.com/gomlx/gomlx/backends/simplego"
	"github.com/gomlx/gomlx/pkg/core/dtypes"
	"github.com/gomlx/gomlx/pkg/core/graph"
	"github.com/gomlx/gomlx/pkg/core/tensors"
	mlctx "github.com/gomlx/gomlx/pkg/ml/context"
	"github.com/gomlx/gomlx/pkg/ml/layers"
	"github.com/gomlx/gomlx/pkg/ml/train"
	"github.com/gomlx/gomlx/pkg/ml/train/losses"
	"github.com/gomlx/gomlx/pkg/ml/train/optimizers"
)

// A model splits GoMLX's training step in two, so that the gradients can be
// averaged in between: differentiate changes no variable and may rerun, and
// apply runs once per committed step.
type model struct {
	vars                          *mlctx.Context
	trainable                     []*mlctx.Variable
	predict, differentiate, apply *mlctx.Exec
}

func network(vars *mlctx.Context, points *graph.Node) *graph.Node {
	x := graph.Tanh(layers.DenseWithBias(vars.In("first"), points, 32))
	x = graph.Tanh(layers.DenseWithBias(vars.In("second"), x, 32))
	return layers.DenseWithBias(vars.In("scores"), x, arms)
}

func newModel() (*model, error) {
	backend, err := simplego.New("")
	if err != nil {
		return nil, err
	}
	// Unchecked, because several graphs share the variables, and Load may make them first.
	m := &model{vars: mlctx.New().Checked(false)}
	m.vars.SetParam(mlctx.ParamInitialSeed, int64(seed))
	adam := optimizers.Adam().LearningRate(0.01).Done().(train.OptimizeWithGradients)

	m.predict = mlctx.MustNewExec(backend, m.vars, func(vars *mlctx.Context, points *graph.Node) *graph.Node {
		return graph.ArgMax(network(vars, points), -1, dtypes.Int32)
	})
	// The loss follows the gradients, and is averaged with them.
	m.differentiate = mlctx.MustNewExec(backend, m.vars, func(vars *mlctx.Context, points, labels *graph.Node) []*graph.Node {
		loss := graph.ReduceAllMean(losses.SparseCategoricalCrossEntropyLogits([]*graph.Node{labels}, []*graph.Node{network(vars, points)}))
		return append(vars.BuildTrainableVariablesGradientsGraph(loss), loss)
	})
	m.apply = mlctx.MustNewExec(backend, m.vars, func(vars *mlctx.Context, grads []*graph.Node) {
		for _, v := range m.trainable {
			v.ValueGraph(grads[0].Graph()) // the optimiser updates only variables that its graph uses
		}
		adam.UpdateGraphWithGradients(vars, grads, dtypes.Float32)
	})

	// Variables come into being when a graph first runs.
	if _, err := m.accuracy([]int{0}); err != nil {
		return nil, err
	}
	m.trainable = slices.DeleteFunc(slices.Collect(m.vars.IterVariables()), func(v *mlctx.Variable) bool { return !v.Trainable })
	return m, nil
}

// sizes lists the elements of each gradient, and then the one of the loss.
func (m *model) sizes() []int {
	var sizes []int
	for _, v := range m.trainable {
		sizes = append(sizes, v.Shape().Size())
	}
	return append(sizes, 1)
}

// backward writes what sizes lists to grad(0), grad(1) and so on.
func (m *model) backward(samples []int, grad func(int) []float32) error {
	points, labels := spiral(samples)
	results, err := m.differentiate.Exec(points, labels)
	for i, result := range results {
		if err := tensors.ConstFlatData(result, func(flat []float32) { copy(grad(i), flat) }); err != nil {
			return err
		}
	}
	return err
}

func (m *model) update(grad func(int) []float32) error {
	var grads []any
	for i, v := range m.trainable {
		grads = append(grads, tensors.FromFlatDataAndDimensions(grad(i), v.Shape().Dimensions...))
	}
	_, err := m.apply.Exec(grads...)
	return err
}

func (m *model) accuracy(samples []int) (float64, error) {
	points, labels := spiral(samples)
	result, err := m.predict.Exec1(points)
	if err != nil {
		return 0, err
	}
	guesses, err := tensors.CopyFlatData[int32](result)
	right := 0
	for i, guess := range guesses {
		if guess == labels[i][0] {
			right++
		}
	}
	return float64(right) / float64(len(samples)), err
}
