package colls_test

import (
	"slices"
	"testing"

	"github.com/rankmesh/rankmesh/colls"
	"github.com/rankmesh/rankmesh/internal/plan"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestDeprecatedPlanner(t *testing.T) {
	dims := must(colls.DimsCreate(6, []int{0, 0}))
	grid := must(colls.NewCart(1, 6, dims, []bool{true, false}))
	if !slices.Equal(grid.Dims(), []int{3, 2}) {
		t.Errorf("the grid is %v", grid.Dims())
	}
	if graph := must(colls.NewGraph(0, 3, []int{1}, []int{2})); graph.Sources()[0] != 1 || graph.Destinations()[0] != 2 {
		t.Errorf("the graph leads from %v to %v", graph.Sources(), graph.Destinations())
	}
	if must(colls.TypeOf[int32]()).String() != must(colls.ParseType("int32")).String() || must(colls.OpaqueType("pair", 12)).Size() != 12 {
		t.Error("the types are not as named")
	}

	planner := colls.NewPlanner(colls.Place{Rank: 1, Size: 6, Topology: grid}, nil, 1024)
	call := colls.Call{
		Kind: colls.Allreduce, Type: must(colls.TypeOf[int32]()), Op: colls.NewOp("first", true, func(left, _, out []int32) { copy(out, left) }),
		Send: make([]byte, 40), Recv: make([]byte, 40), Algorithm: "ring",
	}
	var task plan.Task
	if err := planner.Prepare(&call, &task); err != nil || task.Algorithm != "ring" || task.Count != 10 {
		t.Errorf("planned %d elements by %q, with error %v", task.Count, task.Algorithm, err)
	}
}

func TestDeprecatedHalves(t *testing.T) {
	if colls.NewFloat16(1) != colls.Float16FromBits(0x3c00) || colls.NewBFloat16(1) != colls.BFloat16FromBits(0x3f80) {
		t.Error("1 has the wrong bits")
	}
	halves, back := make([]colls.Float16, 2), make([]float32, 2)
	colls.ToHalves(halves, []float32{1, -2})
	bits := colls.HalfBits(halves)
	colls.FromHalves(back, colls.AsHalves[colls.Float16](bits))
	if !slices.Equal(bits, []uint16{0x3c00, 0xc000}) || !slices.Equal(back, []float32{1, -2}) {
		t.Errorf("1 and -2 became %x and then %v", bits, back)
	}
}
