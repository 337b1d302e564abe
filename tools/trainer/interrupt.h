#ifndef FERRY_TOOLS_TRAINER_INTERRUPT_H_
#define FERRY_TOOLS_TRAINER_INTERRUPT_H_

namespace ferry::trainer {

// Makes SIGINT and SIGTERM set a flag instead of ending the program. Another
// signal, a second or more after the first, ends it at once.
void CatchInterrupts();

// The signal that was received, or 0.
int CaughtSignal();

}  // namespace ferry::trainer

#endif  // FERRY_TOOLS_TRAINER_INTERRUPT_H_
