package elastic_test

import (
	"bytes"
	"errors"
	"io"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/elastic"
)

func mustTensors(t *testing.T, tensors ...elastic.Tensor) elastic.State {
	t.Helper()
	state, err := elastic.Tensors(tensors...)
	if err != nil {
		t.Fatal(err)
	}
	return state
}

func bytesOf(t *testing.T, state elastic.State) []byte {
	t.Helper()
	var saved bytes.Buffer
	if err := state.Save(&saved); err != nil {
		t.Fatal(err)
	}
	return saved.Bytes()
}

func TestTensorsLoadByNameAndReadNoFurther(t *testing.T) {
	half := client.NewBFloat16(1.5)
	saved := bytesOf(t, elastic.Concat(
		mustTensors(t, elastic.NewTensor("w", []float32{1, 2, 3, 4, 5, 6}, 2, 3), elastic.NewTensor("b", []client.BFloat16{half}), elastic.NewTensor[int8]("none", nil)),
		mustTensors(t, elastic.NewTensor("step", []int64{7}))))
	w, b, step := make([]float32, 6), make([]client.BFloat16, 1), make([]int64, 1)
	state := elastic.Concat(
		mustTensors(t, elastic.NewTensor("none", []int8{}), elastic.NewTensor("b", b), elastic.NewTensor("w", w, 2, 3)),
		mustTensors(t, elastic.NewTensor("step", step)))
	r := bytes.NewReader(append(slices.Clone(saved), "more"...))
	if err := state.Load(iotest.HalfReader(r)); err != nil || w[5] != 6 || b[0] != half || step[0] != 7 || r.Len() != len("more") {
		t.Errorf("got %v, %v and %v, with %d bytes left: %v", w, b, step, r.Len(), err)
	}
	for n := range saved {
		if state.Load(bytes.NewReader(saved[:n])) == nil {
			t.Fatalf("loaded %d of %d bytes", n, len(saved))
		}
	}
}

func TestTensorsKeepTheirStoredForm(t *testing.T) {
	const want = "tensors\x01\x01\x00\x2b\x00\x00\x00" + `[{"name":"w","type":"int16","shape":[1,2]}]` + "\x01\x00\x02\x00"
	if got := bytesOf(t, mustTensors(t, elastic.NewTensor("w", []int16{1, 2}, 1, 2))); string(got) != want {
		t.Errorf("got %q", got)
	}
}

func TestTensorsOfAnotherModelChangeNothing(t *testing.T) {
	six := []float32{1, 2, 3, 4, 5, 6}
	first := elastic.NewTensor("first", six)
	for mention, theirs := range map[string][]elastic.Tensor{
		`"w" is "float32" of shape [3 2]`: {first, elastic.NewTensor("w", six, 3, 2)},
		`"w" is "float32" of shape [5]`:   {first, elastic.NewTensor("w", six[:5])},
		`"w" is "int32"`:                  {first, elastic.NewTensor("w", make([]int32, 6), 2, 3)},
		`lacks the tensor "w"`:            {first},
		`has a tensor "x"`:                {first, elastic.NewTensor("w", six, 2, 3), elastic.NewTensor("x", six)},
	} {
		ours := make([]float32, 12)
		state := mustTensors(t, elastic.NewTensor("first", ours[:6]), elastic.NewTensor("w", ours[6:], 2, 3))
		err := state.Load(bytes.NewReader(bytesOf(t, mustTensors(t, theirs...))))
		if !errors.Is(err, client.ErrInvalidArgument) || !strings.Contains(err.Error(), mention) || slices.Max(ours) != 0 {
			t.Errorf("got %v and %v, want a mention of %s", ours, err, mention)
		}
	}
}

func TestBadTensorsAreRefused(t *testing.T) {
	build := func(tensors ...elastic.Tensor) error { _, err := elastic.Tensors(tensors...); return err }
	one := elastic.NewTensor("w", []int{1})
	for mention, err := range map[string]error{
		"two tensors":   build(one, one),
		"not empty":     build(elastic.Tensor{}),
		"UTF-8":         build(elastic.NewTensor("\xff", []int{1})),
		"pointer":       build(elastic.NewTensor("w", []string{""})),
		"shape [2]":     build(elastic.NewTensor("w", []int{1}, 2)),
		"shape [-1 -1]": build(elastic.NewTensor("w", []int{1}, -1, -1)),
		"part 1":        elastic.Concat(mustTensors(t), nil).Save(io.Discard),
		"no tensors":    mustTensors(t, one).Load(strings.NewReader("some other kind of state")),
		"format 2":      mustTensors(t, one).Load(strings.NewReader("tensors\x02 and so on")),
	} {
		if !errors.Is(err, client.ErrInvalidArgument) || !strings.Contains(err.Error(), mention) {
			t.Errorf("got %v, want a mention of %q", err, mention)
		}
	}
}

func TestTensorsStream(t *testing.T) {
	from, to := make([]float32, 16<<20), make([]float32, 16<<20)
	from[len(from)-1] = 1
	source, sink := mustTensors(t, elastic.NewTensor("w", from)), mustTensors(t, elastic.NewTensor("w", to))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	r, w := io.Pipe()
	go func() { w.CloseWithError(source.Save(w)) }()
	err := sink.Load(r)
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; err != nil || to[len(to)-1] != 1 || allocated > 16<<20 {
		t.Errorf("copying 64 MiB allocated %d bytes: %v", allocated, err)
	}
}
