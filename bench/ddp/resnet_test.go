package main

import "testing"

func TestShapeIsResNet50s(t *testing.T) {
	if tensors := resnet50(); len(tensors) != 161 || elements(tensors) != 25_557_032 {
		t.Errorf("%d tensors with %d elements", len(tensors), elements(tensors))
	}
}
