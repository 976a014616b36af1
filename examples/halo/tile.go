package main

import "math"

// An area is a rectangle of the plate, in cells.
type area struct{ top, left, rows, columns int }

func areaAt(coords, dims []int, size int) area {
	top, bottom := coords[0]*size/dims[0], (coords[0]+1)*size/dims[0]
	left, right := coords[1]*size/dims[1], (coords[1]+1)*size/dims[1]
	return area{top, left, bottom - top, right - left}
}

// A tile holds an area's temperatures inside a frame of its neighbors' cells.
type tile struct {
	area
	now, next []float64
	sides     [4]side // in the order of a grid's neighbors: up, down, left, right
}

// A side is a run of cells along a tile's edge.
type side struct{ first, stride, length, outward int }

func newTile(a area, size int) *tile {
	width := a.columns + 2
	t := &tile{area: a, now: make([]float64, (a.rows+2)*width), next: make([]float64, (a.rows+2)*width)}
	t.sides = [4]side{
		{t.index(0, 0), 1, a.columns, -width}, {t.index(a.rows-1, 0), 1, a.columns, width},
		{t.index(0, 0), width, a.rows, -1}, {t.index(0, a.columns-1), width, a.rows, 1},
	}
	for y := range a.rows {
		for x := range a.columns {
			t.now[t.index(y, x)] = initialHeat(float64(a.top+y)/float64(size), float64(a.left+x)/float64(size))
		}
	}
	return t
}

// initialHeat is 1 on a ring, a disc and a bar, and 0 elsewhere.
func initialHeat(y, x float64) float64 {
	ring := math.Abs(math.Hypot(y-0.42, x-0.42)-0.25) < 0.06
	disc := math.Hypot(y-0.78, x-0.78) < 0.1
	bar := math.Abs(y-0.88) < 0.04 && x < 0.5
	if ring || disc || bar {
		return 1
	}
	return 0
}

func (t *tile) index(y, x int) int { return (y+1)*(t.columns+2) + x + 1 }

// update moves a cell towards its four neighbors.
func (t *tile) update(i int) {
	width := t.columns + 2
	t.next[i] = (t.now[i] + t.now[i-width] + t.now[i+width] + t.now[i-1] + t.now[i+1]) / 5
}

// copyEdges fills one block per side.
func (t *tile) copyEdges(blocks []float64) {
	for b, s := range t.sides {
		for k := range s.length {
			blocks[b*len(blocks)/4+k] = t.now[s.first+k*s.stride]
		}
	}
}

// updateInterior updates the cells that need nothing from other ranks.
func (t *tile) updateInterior() {
	for y := 1; y < t.rows-1; y++ {
		for i := t.index(y, 1); i < t.index(y, t.columns-1); i++ {
			t.update(i)
		}
	}
}

// updateEdges takes the neighbors' edges and completes the step.
func (t *tile) updateEdges(halo []float64) {
	for b, s := range t.sides {
		for k := range s.length {
			t.now[s.first+k*s.stride+s.outward] = halo[b*len(halo)/4+k]
		}
	}
	for _, s := range t.sides {
		for k := range s.length {
			t.update(s.first + k*s.stride)
		}
	}
	t.now, t.next = t.next, t.now
}

// cells returns the temperatures without the frame.
func (t *tile) cells() []float64 {
	cells := make([]float64, 0, t.rows*t.columns)
	for y := range t.rows {
		cells = append(cells, t.now[t.index(y, 0):t.index(y, t.columns)]...)
	}
	return cells
}
