// The 16th call of `handle` waits for `holder`, which in `flushLog` waits for `shipper`, which is busy in `compress`.
package main

import "sync"

var (
	lock                          sync.Mutex
	wanted, held, queued, shipped = make(chan int), make(chan int), make(chan int), make(chan int)
	sink                          int
)

//go:noinline
func compress() {
	for i := 0; i < 20000000; i++ {
		sink += i
	}
}

//go:noinline
func flushLog() {
	queued <- 1
	<-shipped
}

//go:noinline
func handle() {
	lock.Lock()
	lock.Unlock()
}

func shipper() {
	<-queued
	compress()
	shipped <- 1
}

func holder() {
	<-wanted
	lock.Lock()
	held <- 1
	flushLog()
	lock.Unlock()
}

func main() {
	go shipper()
	go holder()
	for request := 0; request < 30; request++ {
		if request == 15 {
			wanted <- 1
			<-held
		}
		handle()
	}
}
